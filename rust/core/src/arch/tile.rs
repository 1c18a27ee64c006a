//! A *tile* is a few consecutive rows of a shard, which are checked and written together while they are in cache.

use std::ops::Range;

use super::loops::convert;
use crate::model::ids::Id;

/// Whole rows of ids, and which cells of each row go to the output's layers.
#[derive(Clone, Copy)]
pub struct Tile<'a> {
    pub ids: &'a [i16],
    /// How many ids a row has.
    pub width: usize,
    /// For each layer of the output, where its cell begins in a row.
    pub starts: &'a [usize],
    pub top_k: usize,
}

impl<'a> Tile<'a> {
    pub fn cell(self, row: usize, layer: usize) -> &'a [i16] {
        &self.ids[row * self.width + self.starts[layer]..][..self.top_k]
    }
}

/// Where a tile's ids go.
pub struct Target<'a, 'b, D> {
    /// A slice for each layer.
    pub layers: &'a mut [&'b mut [D]],
    /// The part of each slice to write.
    pub ids: Range<usize>,
    /// Whether to use non-temporal stores, which do not read the output into the cache before overwriting it.
    pub bypass_cache: bool,
    /// An address in each cache line that a later tile reads. They are prefetched, so that reading overlaps with writing.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    pub upcoming: &'a [usize],
}

/// `from` is `[layers, rows, top_k]`, and may have more rows than the target takes.
pub(super) fn widen_layers<D: Id>(from: &[i16], target: Target<'_, '_, D>) {
    for (from, layer) in from.chunks_exact(from.len() / target.layers.len()).zip(target.layers) {
        convert(from, &mut layer[target.ids.clone()]);
    }
}
