//! Spreads a few rows over the layers of a `[layers, rows, top_k]` output, and tests their ids on the way.

use std::ops::Range;

use super::{CleanCheck, Top8, convert, widen_layers_past_cache};
use crate::Result;
use crate::model::ids::Id;

/// Where one tile's ids go.
pub struct Target<'a, 'b, D> {
    /// A slice for each layer.
    pub layers: &'a mut [&'b mut [D]],
    /// The part of each slice to write.
    pub ids: Range<usize>,
    /// Whether to store past the cache, so that the output is not read before it is overwritten.
    pub bypass_cache: bool,
    /// Addresses that will be read next. They are prefetched, so that reading overlaps with writing.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    pub upcoming: &'a [Range<usize>],
}

/// Which cells of a row go to the layers.
#[derive(Clone, Copy)]
pub struct Cells<'a> {
    /// The ids in a row.
    pub width: usize,
    /// Where each layer's cell begins in a row.
    pub starts: &'a [usize],
    pub top_k: usize,
}

pub struct Spread<'a> {
    cells: Cells<'a>,
    num_experts: usize,
    way: Way,
}

enum Way {
    OnePass(Top8),
    /// Pick the cells out, test them, and then store them.
    InSteps(CleanCheck),
}

impl<'a> Spread<'a> {
    /// For tiles of `rows` rows.
    pub fn new(cells: Cells<'a>, rows: usize, num_experts: usize) -> Result<Self> {
        let way = match Top8::detect(cells.top_k) {
            Some(kernel) => Way::OnePass(kernel),
            None => {
                let is_moe = std::iter::repeat_n(true, rows * cells.starts.len());
                Way::InSteps(CleanCheck::new(is_moe, 1, cells.top_k, num_experts)?)
            }
        };
        Ok(Self { cells, num_experts, way })
    }

    /// Writes as many rows of `tile` as the target takes. If that gives true, their ids are in range and no
    /// cell repeats one. `picked` is scratch space, which the caller may keep for the next tile.
    pub fn write<D: Id>(&self, tile: &[i16], picked: &mut Vec<i16>, target: Target<'_, '_, D>) -> Result<bool> {
        let clean = match &self.way {
            Way::OnePass(kernel) => return Ok(kernel.spread(tile, self.cells, target, self.num_experts as u16)),
            Way::InSteps(clean) => clean,
        };
        let layer_ids = tile.len() / self.cells.width * self.cells.top_k;
        let ids = layer_ids * self.cells.starts.len();
        picked.try_reserve_exact(ids.saturating_sub(picked.len()))?;
        picked.resize(ids, 0);
        pick_cells(tile, self.cells, picked);
        if target.bypass_cache {
            widen_layers_past_cache(picked, target);
        } else {
            widen_layers(picked, target);
        }
        Ok(clean.passes(picked))
    }
}

/// `from` is `[layers, rows, top_k]`, and may have more rows than the target takes.
pub(super) fn widen_layers<D: Id>(from: &[i16], target: Target<'_, '_, D>) {
    for (from, layer) in from.chunks_exact(from.len() / target.layers.len()).zip(target.layers) {
        convert(from, &mut layer[target.ids.clone()]);
    }
}

/// Turns rows into `[layers, rows, top_k]`.
fn pick_cells(rows: &[i16], cells: Cells<'_>, out: &mut [i16]) {
    let Cells { width, starts, top_k } = cells;
    // With a constant length, copying a cell is a move or two and not a call.
    let pick = match top_k {
        1 => pick_column::<1>,
        2 => pick_column::<2>,
        4 => pick_column::<4>,
        6 => pick_column::<6>,
        8 => pick_column::<8>,
        10 => pick_column::<10>,
        _ => pick_any_column,
    };
    for (&start, out) in starts.iter().zip(out.chunks_exact_mut(rows.len() / width * top_k)) {
        pick(&rows[start..], width, top_k, out);
    }
}

/// Fills `out` with the cell that begins `ids`, and with those that follow it at every `width` ids.
fn pick_any_column(ids: &[i16], width: usize, top_k: usize, out: &mut [i16]) {
    for (row, cell) in ids.chunks(width).zip(out.chunks_exact_mut(top_k)) {
        cell.copy_from_slice(&row[..top_k]);
    }
}

/// The same, four cells at a time, which spreads the cost of the loop.
fn pick_column<const TOP_K: usize>(ids: &[i16], width: usize, _top_k: usize, out: &mut [i16]) {
    let (cells, step) = (ids.as_chunks::<TOP_K>().0, width / TOP_K);
    let (fours, rest) = out.as_chunks_mut::<TOP_K>().0.as_chunks_mut::<4>();
    for (index, four) in fours.iter_mut().enumerate() {
        *four = [0, 1, 2, 3].map(|row| cells[(4 * index + row) * step]);
    }
    for (row, cell) in (4 * fours.len()..).zip(rest) {
        *cell = cells[row * step];
    }
}
