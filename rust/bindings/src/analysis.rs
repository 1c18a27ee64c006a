//! Checks and comparisons.

use std::ops::Range;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use routed_experts_core::analysis::compare::Comparison;
use routed_experts_core::analysis::{self, stats};

use crate::args::{self, Options};
use crate::detach_if_large;
use crate::errors::Result;
use crate::export::OwnedBytes;
use crate::fallible::{IntoObject, dict_of, list_of};
use crate::objects::{self, Any};
use crate::source::Source;

/// Checks the ids, filler included, and gives the smallest range that holds them and 0.
#[pyfunction]
pub fn check_ids<'py>(py: Python<'py>, source: &Source, options: &Options) -> Result<Bound<'py, PyList>> {
    let (source, layout) = (&source.0, options.0.layout.as_ref());
    let (low, high) = detach_if_large(py, source.size(), || stats::id_range(source, source.shape.rows(), layout))?;
    Ok(list_of(py, [low, high].map(i64::from))?)
}

/// Gives `coverage`, and `problems` as a table of int64.
#[pyfunction]
pub fn check<'py>(source: &Source, layout: &Any<'py>) -> Result<Bound<'py, PyDict>> {
    let (py, source, layout) = (layout.py(), &source.0, args::layout(layout)?);
    let (covered, table) = detach_if_large(py, source.size(), || {
        analysis::check::check(source, &layout).and_then(|findings| Ok((findings.covered, findings.table()?)))
    })?;
    let cells = source.real_rows() * layout.moe_layers().len();
    let coverage = objects::float(py, if cells == 0 { 1.0 } else { covered as f64 / cells as f64 })?;
    let problems = Bound::new(py, OwnedBytes::new(table, true))?.into_any();
    Ok(dict_of(py, [("coverage", coverage), ("problems", problems)])?)
}

#[pyfunction]
pub fn expert_load(source: &Source, layout: &Any<'_>, wanted: Option<&[u8]>) -> Result<OwnedBytes> {
    let (py, layout) = (layout.py(), args::layout(layout)?);
    Ok(OwnedBytes::new(detach_if_large(py, source.0.size(), || stats::expert_load(&source.0, &layout, wanted))?, true))
}

/// Gives how many positions `changed`, and the ranges at which the rows of `b` could replace those of `a`.
#[pyfunction]
pub fn compare<'py>(py: Python<'py>, a: &Source, b: &Source, options: &Options) -> Result<Bound<'py, PyDict>> {
    let found = compared(py, a, b, options, None)?;
    let pairs =
        |ranges: &[Range<usize>]| list_of(py, ranges.iter().map(|range| (range.start, range.end))).map(Bound::into_any);
    let fields = [
        ("changed", objects::count(py, found.changed)?),
        ("only_in_b", pairs(&found.only_in_b)?),
        ("other_in_b", pairs(&found.other_in_b)?),
    ];
    Ok(dict_of(py, fields)?)
}

/// Gives the counts of a `Diff`. `wanted` has a flag for each position.
#[pyfunction]
pub fn diff<'py>(
    py: Python<'py>,
    a: &Source,
    b: &Source,
    options: &Options,
    wanted: Option<&[u8]>,
) -> Result<Bound<'py, PyDict>> {
    let found = compared(py, a, b, options, wanted)?;
    let fields = [
        ("compared", objects::count(py, found.compared)?),
        ("changed", objects::count(py, found.changed)?),
        ("first_changed", found.first_changed.into_object(py)?),
        ("changed_per_layer", list_of(py, found.changed_per_layer)?.into_any()),
        ("replaced", objects::count(py, found.replaced)?),
        ("routers", objects::count(py, found.routers)?),
    ];
    Ok(dict_of(py, fields)?)
}

fn compared(py: Python<'_>, a: &Source, b: &Source, options: &Options, wanted: Option<&[u8]>) -> Result<Comparison> {
    let (bytes, layout) = (a.0.size().min(b.0.size()), options.0.layout.as_ref());
    Ok(detach_if_large(py, bytes, || analysis::compare::compare(&a.0, &b.0, layout, wanted))?)
}
