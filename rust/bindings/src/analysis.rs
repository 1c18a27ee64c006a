//! Checks, comparisons and batches.

use std::ops::Range;

use pyo3::prelude::*;
use pyo3::types::PyList;
use routed_experts_core::analysis::{self, stats};
use routed_experts_core::batch::pack::{self, Sample};
use routed_experts_core::{self as core, Filler, IdType, Layout, Storage};

use crate::args::{self, Any, Options};
use crate::detach_if_large;
use crate::errors::Result;
use crate::export::OwnedBytes;
use crate::foreign::Buffer;
use crate::source::Source;

/// Checks the ids, filler included, and gives the smallest range that holds them and 0.
#[pyfunction]
pub fn check_ids(py: Python<'_>, source: &Source, options: &Options) -> Result<(i16, i16)> {
    let (source, layout) = (&source.0, options.0.layout.as_ref());
    Ok(detach_if_large(py, source.size(), || stats::id_range(source, source.shape.rows(), layout))?)
}

/// Gives the rows covered, and `make_problem(kind, start, end, layer)` for each problem.
#[pyfunction]
pub fn check<'py>(source: &Source, layout: &Any<'py>, make_problem: &Any<'py>) -> Result<(usize, Bound<'py, PyList>)> {
    let (py, layout) = (layout.py(), args::layout(layout)?);
    let findings = detach_if_large(py, source.0.size(), || analysis::check::check(&source.0, &layout))?;
    let problems = crate::objects::list(py)?;
    for analysis::check::Problem { kind, positions, layer } in findings.problems {
        problems.append(make_problem.call1((kind.name(), positions.start, positions.end, layer))?)?;
    }
    Ok((findings.covered, problems))
}

#[pyfunction]
pub fn expert_load(source: &Source, layout: &Any<'_>) -> Result<OwnedBytes> {
    let (py, layout) = (layout.py(), args::layout(layout)?);
    Ok(OwnedBytes::new(detach_if_large(py, source.0.size(), || stats::expert_load(&source.0, &layout))?, true))
}

#[derive(IntoPyObject)]
pub struct Comparison {
    compared: usize,
    changed: usize,
    first_changed: Option<usize>,
    changed_per_layer: Vec<usize>,
    only_in_b: Vec<(usize, usize)>,
    other_in_b: Vec<(usize, usize)>,
}

#[pyfunction]
pub fn compare(py: Python<'_>, a: &Source, b: &Source, options: &Options) -> Result<Comparison> {
    let (bytes, layout) = (a.0.size().min(b.0.size()), options.0.layout.as_ref());
    let found = detach_if_large(py, bytes, || analysis::compare::compare(&a.0, &b.0, layout))?;
    let pairs = |ranges: Vec<Range<usize>>| ranges.into_iter().map(|range| (range.start, range.end)).collect();
    Ok(Comparison {
        compared: found.compared,
        changed: found.changed,
        first_changed: found.first_changed,
        changed_per_layer: found.changed_per_layer,
        only_in_b: pairs(found.only_in_b),
        other_in_b: pairs(found.other_in_b),
    })
}

/// `(source, tokens, first_row, region_start, region_end)`
type Placed = (Py<Source>, usize, usize, usize, usize);

/// A batch whose counts are checked, so that Python can allocate or check its arrays.
#[pyclass(frozen, module = "routed_experts._core")]
pub struct Packing {
    samples: Vec<Placed>,
    rows: usize,
    layout: Layout,
    layers: Option<Vec<usize>>,
    filler: Filler,
    id_type: IdType,
}

impl Packing {
    fn plan(&self) -> core::Result<pack::Packing<'_>> {
        let samples = self.samples.iter().map(|&(ref source, tokens, first_row, start, end)| Sample {
            source: &source.get().0,
            tokens,
            first_row,
            region: start..end,
        });
        pack::Packing::new(samples.collect(), self.rows, &self.layout, self.layers.as_deref())
    }
}

#[pymethods]
impl Packing {
    #[new]
    fn new(
        samples: Vec<Placed>,
        rows: &Any<'_>,
        layout: &Any<'_>,
        layers: Option<Vec<usize>>,
        pad: Option<&str>,
        dtype: &Any<'_>,
    ) -> Result<Self> {
        let (rows, layout) = (args::count(rows, "the batch's tokens")?, args::layout(layout)?);
        let filler = Filler::parse(pad.unwrap_or("None"), Some(&layout))?;
        let id_type = args::dtype(dtype, &[IdType::I16, IdType::I32, IdType::I64])?;
        Ok(Self { samples, rows, layout, layers, filler, id_type })
    }

    /// Checks the samples, and gives the batch's layers, top_k and dtype.
    fn columns(&self) -> Result<(usize, usize, &'static str)> {
        let shape = self.plan()?.shape;
        Ok((shape.layers(), shape.top_k(), self.id_type.name()))
    }

    fn allocate(&self) -> Result<OwnedBytes> {
        Ok(OwnedBytes::new(Storage::new(self.plan()?.shape.ids() * self.id_type.width())?, true))
    }

    fn write(&self, ids: &Any<'_>, mask: &Any<'_>) -> Result<()> {
        let (py, plan) = (ids.py(), self.plan()?);
        let (mut ids, mut mask) = (Buffer::new(ids, "out")?, Buffer::new(mask, "mask")?);
        Ok(Buffer::write_both(&mut ids, &mut mask, |ids, mask| {
            detach_if_large(py, ids.len(), || plan.write(self.filler, self.id_type, ids, mask))
        })??)
    }
}
