//! Payloads as core sources.

use std::collections::HashMap;

use pyo3::prelude::*;
use pyo3::types::{PyList, PyString, PyTuple};
use routed_experts_core::wire::json::Place;
use routed_experts_core::wire::{self, Envelope, NestedLists};
use routed_experts_core::{self as core, error, fail};

use crate::Any;
use crate::args::{Options, integer, stated_count, type_name};
use crate::errors::Result;
use crate::export::Rows;
use crate::foreign::borrow;

/// A recognised payload, not yet decoded.
#[pyclass(frozen, module = "routed_experts._core")]
pub struct Source(pub core::Source);

#[pymethods]
impl Source {
    /// The keys under which a reply holds its payloads.
    #[staticmethod]
    fn places() -> HashMap<&'static str, &'static [&'static str]> {
        Place::KEYS.into()
    }

    #[staticmethod]
    fn from_text(field: &str, text: &Any<'_>, options: &Options) -> Result<Self> {
        Ok(Self(wire::text(field, borrow(text, field)?, options.0.layout.as_ref())?))
    }

    #[staticmethod]
    fn from_object(
        field: &str,
        text: &Any<'_>,
        shape: &Any<'_>,
        dtype: Option<&Any<'_>>,
        encoding: Option<&Any<'_>>,
        start: Option<&Any<'_>>,
        padding: Option<&Any<'_>>,
    ) -> Result<Self> {
        let in_field = |error: core::Error| error.in_field(field);
        let envelope = Envelope {
            shape: &dims(shape).map_err(in_field)?,
            dtype: dtype.map(|value| name(value, "dtype")).transpose().map_err(in_field)?,
            encoding: encoding.map(|value| name(value, "encoding")).transpose().map_err(in_field)?,
        };
        placed(wire::object(field, borrow(text, field)?, &envelope)?, start, padding)
    }

    #[staticmethod]
    fn from_raw(
        field: &str,
        data: &Any<'_>,
        shape: &Any<'_>,
        dtype: &Any<'_>,
        start: Option<&Any<'_>>,
        padding: Option<&Any<'_>>,
    ) -> Result<Self> {
        let in_field = |error: core::Error| error.in_field(field);
        let (dims, dtype) = (dims(shape).map_err(in_field)?, name(dtype, "dtype").map_err(in_field)?);
        placed(wire::raw(field, borrow(data, field)?, &dims, dtype)?, start, padding)
    }

    #[staticmethod]
    fn from_rows(field: &str, rows: &Rows) -> Result<Self> {
        Ok(Self(rows.source(field)?))
    }

    /// An empty list takes its columns from `like`, or else from the layout.
    #[staticmethod]
    fn from_lists(field: &str, rows: &Any<'_>, like: Option<&Self>, options: &Options) -> Result<Self> {
        let layout_shape = options.0.layout.as_ref().map(core::Layout::empty_shape).transpose()?;
        let source = read_lists(rows).and_then(|ids| ids.finish(field, like.map(|like| like.0.shape).or(layout_shape)));
        Ok(Self(source.map_err(|error| error.in_field(field))?))
    }

    /// Refuses an array whose rows would be above `max_bytes` once decoded, so that it need not be copied to find out.
    #[staticmethod]
    fn check_size(field: &str, shape: &Any<'_>, options: &Options) -> Result<()> {
        let shape =
            dims(shape).and_then(|dims| core::Shape::from_dims(&dims)).map_err(|error| error.in_field(field))?;
        let kept = shape.with_rows(shape.rows().min(options.0.max_seq_len.unwrap_or(usize::MAX)))?;
        let (bytes, max_bytes) = (kept.ids() * options.0.dtype.width(), options.0.max_bytes);
        if bytes as u64 > max_bytes {
            fail!(
                Limit { field: "max_bytes", expected: max_bytes, got: bytes },
                "a result of shape {kept} takes {bytes} bytes, above max_bytes={max_bytes}"
            );
        }
        Ok(())
    }

    fn renamed(&self, field: String) -> Self {
        let mut source = self.0.clone();
        source.field = field;
        Self(source)
    }

    #[getter]
    fn field(&self) -> &str {
        &self.0.field
    }

    #[getter]
    fn form(&self) -> &'static str {
        self.0.form.name()
    }

    #[getter]
    fn shape(&self) -> (usize, usize, usize) {
        self.0.shape.dims()
    }

    #[getter]
    fn start(&self) -> usize {
        self.0.origin()
    }

    #[getter]
    fn padding(&self) -> usize {
        self.0.padding
    }

    #[getter]
    fn wire_dtype(&self) -> &'static str {
        self.0.id_type.name()
    }
}

fn placed(source: core::Source, start: Option<&Any<'_>>, padding: Option<&Any<'_>>) -> Result<Source> {
    let stated = |value: Option<&Any<'_>>, name| {
        value.map(|value| stated_count(value, name)).transpose().map_err(|error| error.in_field(&source.field))
    };
    let (start, padding) = (stated(start, "start")?, stated(padding, "padding")?);
    Ok(Source(source.placed(start, padding.unwrap_or(0))?))
}

fn name<'a>(value: &'a Any<'_>, key: &str) -> core::Result<&'a str> {
    let text = value.cast::<PyString>().ok().and_then(|text| text.to_str().ok());
    text.ok_or_else(|| error!(Format, "{key} must be a name, got {}", type_name(value)))
}

fn dims(shape: &Any<'_>) -> core::Result<Vec<usize>> {
    let mut dims = Vec::with_capacity(3);
    each_item(shape, "shape as a list of [tokens, layers, top_k]", |dim| {
        if dims.len() == 3 {
            fail!(Format, "shape must be [tokens, layers, top_k], got rank {}", shape.len().unwrap_or(4));
        }
        stated_count(dim, "each size in shape").map(|dim| dims.push(dim))
    })?;
    Ok(dims)
}

fn read_lists(rows: &Any<'_>) -> core::Result<NestedLists> {
    const EXPECTED: &str = "lists nested as [tokens, layers, top_k]";
    let mut ids = NestedLists::default();
    each_item(rows, EXPECTED, |row| {
        each_item(row, EXPECTED, |layer| {
            each_item(layer, EXPECTED, |id| match integer(id) {
                Some(id) => ids.push(id),
                None => fail!(Format, "expected an integer id at {}, got {}", ids.place(), type_name(id)),
            })?;
            ids.end_layer()
        })?;
        ids.end_row()
    })?;
    Ok(ids)
}

fn each_item(items: &Any<'_>, expected: &str, mut visit: impl FnMut(&Any<'_>) -> core::Result<()>) -> core::Result<()> {
    if let Ok(list) = items.cast::<PyList>() {
        list.iter().try_for_each(|item| visit(&item))
    } else if let Ok(tuple) = items.cast::<PyTuple>() {
        tuple.iter().try_for_each(|item| visit(&item))
    } else {
        fail!(Format, "expected {expected}, got {}", type_name(items))
    }
}
