//! Batches and shards.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use routed_experts_core::batch::{self, BatchOptions, Order, Rank, Sample, Sharding, Side, Split, Tail, Total};
use routed_experts_core::{self as core, Error, Filler, fail};

use crate::Any;
use crate::args;
use crate::detach_if_large;
use crate::errors::Result;
use crate::export::{OwnedBytes, Rows};
use crate::foreign::{Buffer, borrow};
use crate::source::Source;

type List<'py> = Bound<'py, PyList>;

/// Which token each row of the output belongs to.
#[pyclass(frozen, module = "routed_experts._core")]
pub struct Geometry(Arc<batch::Geometry>);

#[pymethods]
impl Geometry {
    #[staticmethod]
    fn packed(lengths: &List<'_>, align: &Any<'_>, pad_to: Option<&Any<'_>>, multiple: &Any<'_>) -> Result<Self> {
        let (lengths, align) = (read_lengths(lengths)?, args::count(align, "align")?);
        Ok(Self(batch::Geometry::packed(lengths, align, total(pad_to, multiple)?)?.into()))
    }

    #[staticmethod]
    fn stacked(lengths: &List<'_>, pad_to: Option<&Any<'_>>, pads_left: bool) -> Result<Self> {
        let width = pad_to.map(|width| args::count(width, "pad_to")).transpose()?;
        let side = if pads_left { Side::Left } else { Side::Right };
        Ok(Self(batch::Geometry::stacked(read_lengths(lengths)?, width, side)?.into()))
    }

    #[staticmethod]
    fn masked(lengths: &List<'_>, mask: &[u8], width: usize) -> Result<Self> {
        Ok(Self(batch::Geometry::masked(read_lengths(lengths)?, mask, width)?.into()))
    }

    /// Python has checked `sharding`: `(cp rank, cp size, sp rank, sp size, is zigzag, align, tail is last)`.
    #[staticmethod]
    fn sharded(
        lengths: &List<'_>,
        sharding: (usize, usize, usize, usize, bool, usize, bool),
        width: Option<usize>,
        offsets: Option<&List<'_>>,
        pad_to: Option<&Any<'_>>,
        multiple: &Any<'_>,
    ) -> Result<Self> {
        let (cp_rank, cp_size, sp_rank, sp_size, is_zigzag, align, tail_is_last) = sharding;
        let sharding = Sharding {
            cp: Rank::new("cp", cp_rank, cp_size)?,
            sp: Rank::new("sp", sp_rank, sp_size)?,
            split: if is_zigzag { Split::Zigzag } else { Split::Contiguous },
        };
        let (lengths, tail) = (read_lengths(lengths)?, if tail_is_last { Tail::Last } else { Tail::Own });
        let geometry = match (width, offsets) {
            (Some(width), _) => sharding.stacked(lengths, width)?,
            (None, Some(offsets)) => {
                sharding.placed(lengths, &read_list(offsets, |_, offset| args::count(offset, "each of offsets"))?)?
            }
            (None, None) => sharding.packed(lengths, align, total(pad_to, multiple)?, tail)?,
        };
        Ok(Self(geometry.into()))
    }

    fn rows(&self) -> usize {
        self.0.rows()
    }

    fn offsets<'py>(&self, py: Python<'py>, align: usize) -> PyResult<List<'py>> {
        let offsets = PyList::empty(py);
        self.0.offsets(align).try_for_each(|offset| offsets.append(offset))?;
        Ok(offsets)
    }

    /// The sample and the position of each row: int32, `[2, rows]`.
    fn origins(&self) -> Result<OwnedBytes> {
        Ok(OwnedBytes::new(self.0.origins()?, true))
    }

    /// A value of `width` bytes for each row, from each sample's last values.
    fn lay_out(&self, tails: &List<'_>, width: u8, padding: u8) -> Result<OwnedBytes> {
        let tails = read_list(tails, |_, tail| borrow(tail, "values"))?;
        Ok(OwnedBytes::new(self.0.lay_out(&tails, width.into(), padding)?, true))
    }
}

/// A batch whose counts are checked, so that Python can allocate or check its output.
#[pyclass(frozen, module = "routed_experts._core")]
pub struct BatchPlan(batch::BatchPlan);

#[pymethods]
impl BatchPlan {
    /// Each sample has an item in `sources`, a `Source` or a tuple of `Rows`, and one in `token_ids`, which may be None.
    #[new]
    #[pyo3(signature = (geometry, sources, token_ids, *, layout, layers, by_layer, pad, fill_missing, dtype))]
    #[expect(clippy::too_many_arguments, reason = "one for each Python keyword")]
    fn new(
        geometry: &Geometry,
        sources: &List<'_>,
        token_ids: &List<'_>,
        layout: &Any<'_>,
        layers: Option<&List<'_>>,
        by_layer: bool,
        pad: Option<&str>,
        fill_missing: bool,
        dtype: &Any<'_>,
    ) -> Result<Self> {
        let layout = args::layout(layout)?;
        let options = BatchOptions {
            layers: layers
                .map(|layers| read_list(layers, |_, layer| args::count(layer, "each of layers")))
                .transpose()?,
            order: if by_layer { Order::ByLayer } else { Order::ByToken },
            filler: Filler::parse(pad.unwrap_or("None"), Some(&layout))?,
            fill_missing,
            dtype: args::dtype(dtype, batch::BatchPlan::DTYPES)?,
            layout,
        };
        let samples = read_list(sources, |index, source| {
            let (tokens, (parts, routed_until)) = (token_ids.get_item(index)?, read_parts(source, index)?);
            Ok(Sample {
                parts,
                routed_until,
                token_ids: (!tokens.is_none()).then(|| borrow(&tokens, "token_ids")).transpose()?,
            })
        })?;
        Ok(Self(batch::BatchPlan::new(geometry.0.clone(), samples, options)?))
    }

    fn layers(&self) -> usize {
        self.0.layers()
    }

    fn dtype(&self) -> &'static str {
        self.0.dtype().name()
    }

    fn allocate(&self) -> Result<OwnedBytes> {
        Ok(OwnedBytes::new(self.0.allocate()?, true))
    }

    /// Fills `out`, and returns `[2, rows]` flags: which rows are real, and which are missing.
    fn write(&self, out: &Any<'_>) -> Result<OwnedBytes> {
        let (py, mut out) = (out.py(), Buffer::new(out, "out")?);
        self.0.check_apart_from(out.addresses())?;
        let Some(flags) = out.write(|out| detach_if_large(py, out.len(), || self.0.write(out))) else {
            fail!(Usage { field: "out" }, "out must be writable");
        };
        Ok(OwnedBytes::new(flags?, true))
    }
}

/// A sample's parts, and the position up to which their rows are known to be routed.
fn read_parts(routing: &Any<'_>, index: usize) -> Result<(Vec<core::Source>, usize)> {
    if let Ok(source) = routing.cast::<Source>() {
        return Ok((vec![source.get().0.clone()], 0));
    }
    let (given, field) = (routing.cast::<PyTuple>().map_err(PyErr::from)?, format!("sample {index}"));
    let (mut parts, mut routed_until) = (Vec::new(), None);
    parts.try_reserve_exact(given.len()).map_err(Error::from)?;
    for part in given {
        let rows = part.cast::<Rows>().map_err(PyErr::from)?.get();
        let source = rows.source(&field)?;
        // A part adds to the count only if every row before it is known.
        if routed_until.is_none_or(|position| position == source.origin()) {
            routed_until = Some(source.origin() + rows.routed_rows);
        }
        parts.push(source);
    }
    Ok((parts, routed_until.unwrap_or(0)))
}

fn total(pad_to: Option<&Any<'_>>, multiple: &Any<'_>) -> Result<Total> {
    let at_least = pad_to.map(|rows| args::count(rows, "pad_to")).transpose()?;
    Ok(Total { at_least, multiple: args::count(multiple, "pad_to_multiple")? })
}

fn read_lengths(lengths: &List<'_>) -> Result<Vec<usize>> {
    // Formatting the name is slow, so that is only done for a length that fails.
    read_list(lengths, |index, length| {
        args::count(length, "").or_else(|_| args::count(length, &format!("the length of sample {index}")))
    })
}

/// Converts each item. Raises `MemoryError` if the list is too long, where PyO3's conversion to a `Vec` would abort.
pub fn read_list<T>(items: &List<'_>, mut read: impl FnMut(usize, &Any<'_>) -> Result<T>) -> Result<Vec<T>> {
    let (mut values, count) = (Vec::new(), items.len());
    values.try_reserve_exact(count).map_err(Error::from)?;
    for (index, item) in items.iter().take(count).enumerate() {
        values.push(read(index, &item)?);
    }
    Ok(values)
}
