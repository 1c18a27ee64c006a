//! Checks and comparisons.

use std::ops::Range;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use routed_experts_core::analysis::compare::Comparison;
use routed_experts_core::analysis::{self, stats};

use crate::Any;
use crate::args::{self, Options};
use crate::detach_if_large;
use crate::errors::Result;
use crate::export::OwnedBytes;
use crate::source::Source;

/// Checks the ids, filler included, and returns the smallest range that holds them and 0.
#[pyfunction]
pub fn check_ids(py: Python<'_>, source: &Source, options: &Options) -> Result<[i16; 2]> {
    let (source, layout) = (&source.0, options.0.layout.as_ref());
    Ok(detach_if_large(py, source.size(), || stats::id_range(source, source.shape.rows(), layout))?.into())
}

/// Returns `coverage`, and `problems` as a table of int64.
#[pyfunction]
pub fn check<'py>(source: &Source, layout: &Any<'py>) -> Result<Bound<'py, PyDict>> {
    let (py, source, layout) = (layout.py(), &source.0, args::layout(layout)?);
    let (covered, table) = detach_if_large(py, source.size(), || {
        analysis::check::check(source, &layout).and_then(|findings| Ok((findings.covered, findings.table()?)))
    })?;
    let cells = source.real_rows() * layout.moe_layers().len();
    let result = PyDict::new(py);
    result.set_item("coverage", if cells == 0 { 1.0 } else { covered as f64 / cells as f64 })?;
    result.set_item("problems", OwnedBytes::new(table, true))?;
    Ok(result)
}

#[pyfunction]
pub fn expert_load(source: &Source, layout: &Any<'_>, wanted: Option<&[u8]>) -> Result<OwnedBytes> {
    let (py, layout) = (layout.py(), args::layout(layout)?);
    Ok(OwnedBytes::new(detach_if_large(py, source.0.size(), || stats::expert_load(&source.0, &layout, wanted))?, true))
}

/// Returns how many positions `changed`, and the ranges at which the rows of `b` could replace those of `a`.
#[pyfunction]
pub fn compare<'py>(py: Python<'py>, a: &Source, b: &Source, options: &Options) -> Result<Bound<'py, PyDict>> {
    let (comparison, result) = (compared(py, a, b, options, None)?, PyDict::new(py));
    let pairs = |ranges: &[Range<usize>]| PyList::new(py, ranges.iter().map(|range| (range.start, range.end)));
    result.set_item("changed", comparison.changed)?;
    result.set_item("only_in_b", pairs(&comparison.only_in_b)?)?;
    result.set_item("other_in_b", pairs(&comparison.other_in_b)?)?;
    Ok(result)
}

/// Returns the counts of a `Diff`. `wanted` has a flag for each position.
#[pyfunction]
pub fn diff<'py>(
    py: Python<'py>,
    a: &Source,
    b: &Source,
    options: &Options,
    wanted: Option<&[u8]>,
) -> Result<Bound<'py, PyDict>> {
    let (comparison, result) = (compared(py, a, b, options, wanted)?, PyDict::new(py));
    result.set_item("compared", comparison.compared)?;
    result.set_item("changed", comparison.changed)?;
    result.set_item("first_changed", comparison.first_changed)?;
    result.set_item("changed_per_layer", comparison.changed_per_layer)?;
    result.set_item("replaced", comparison.replaced)?;
    result.set_item("routers", comparison.routers)?;
    Ok(result)
}

fn compared(py: Python<'_>, a: &Source, b: &Source, options: &Options, wanted: Option<&[u8]>) -> Result<Comparison> {
    let (bytes, layout) = (a.0.size().min(b.0.size()), options.0.layout.as_ref());
    Ok(detach_if_large(py, bytes, || analysis::compare::compare(&a.0, &b.0, layout, wanted))?)
}
