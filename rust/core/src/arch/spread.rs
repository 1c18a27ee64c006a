//! Transposes a tile into the layers of a `[layers, rows, top_k]` output, and checks its ids on the way.

use super::tile::{Target, Tile, widen_layers};
use super::{CellCheck, Top8, widen_layers_past_cache};
use crate::Result;
use crate::model::ids::Id;

pub struct Spread {
    /// How many rows a gathered tile should have.
    pub tile_rows: usize,
    num_experts: usize,
    method: Method,
}

enum Method {
    OnePass(Top8),
    /// Transpose the cells, store them, and then check them.
    InSteps(CellCheck),
}

/// A tile that is gone over several times has about this many ids, so that it stays in the L1 cache.
const TILE_IDS: usize = 6 << 10;
/// With fewer rows, each layer would get too few whole cache lines at a time.
pub const MIN_TILE_ROWS: usize = 32;
const MAX_TILE_ROWS: usize = 128;
/// An L1 cache holds about this many lines whose addresses are equal modulo [`L1_WAY_BYTES`].
const L1_WAYS: usize = 8;
const L1_WAY_BYTES: usize = 4096;

impl Spread {
    /// For an output of `layers` layers, from gathered rows of `width` ids.
    pub fn new(layers: usize, width: usize, top_k: usize, num_experts: usize) -> Result<Self> {
        let tile_rows = (TILE_IDS / width.max(layers * top_k)).max(1).next_multiple_of(MIN_TILE_ROWS);
        let method = match Top8::detect(top_k) {
            Some(kernel) => Method::OnePass(kernel),
            None => Method::InSteps(CellCheck::new(std::iter::repeat_n(true, layers), tile_rows, top_k, num_experts)?),
        };
        Ok(Self { tile_rows, num_experts, method })
    }

    /// How many rows a tile should have if it is read in place, from rows of `row_ids` ids. `None` if gathering
    /// it first is faster.
    ///
    /// The one-pass kernel gains from larger tiles, which need fewer store fences and leave fewer cache lines partly
    /// written. But it walks down one column at a time, and the lines of that column must stay in the L1 cache for the
    /// next. If a row's size is a multiple of a large power of two, they compete for the same few places there.
    pub fn tile_rows_in_place(&self, row_ids: usize) -> Option<usize> {
        let rows_that_fit = (L1_WAYS * L1_WAY_BYTES) >> (row_ids * size_of::<i16>()).trailing_zeros();
        matches!(self.method, Method::OnePass(_)).then(|| rows_that_fit.clamp(MIN_TILE_ROWS, MAX_TILE_ROWS))
    }

    /// Writes as many rows of `tile` as the target takes. Returns true if their ids are all in range, and no cell
    /// repeats one. `picked` is scratch space, which the caller may keep for the next tile.
    pub fn write<D: Id>(&self, tile: Tile<'_>, picked: &mut Vec<i16>, target: Target<'_, '_, D>) -> Result<bool> {
        let check = match &self.method {
            Method::OnePass(kernel) => return Ok(kernel.spread(tile, target, self.num_experts as u16)),
            Method::InSteps(check) => check,
        };
        let ids = tile.ids.len() / tile.width * tile.top_k * tile.starts.len();
        picked.try_reserve_exact(ids.saturating_sub(picked.len()))?;
        picked.resize(ids, 0);
        pick_cells(tile, picked);
        if target.bypass_cache {
            widen_layers_past_cache(picked, target);
        } else {
            widen_layers(picked, target);
        }
        Ok(check.passes(picked))
    }
}

/// Turns rows into `[layers, rows, top_k]`.
fn pick_cells(tile: Tile<'_>, out: &mut [i16]) {
    let Tile { ids: rows, width, starts, top_k } = tile;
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
