//! AVX2 loops for a `top_k` of 8, which most large models have. A cell then fills half a register exactly.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::widen::{prefetch_share, stream_cell};
use crate::arch::cells::is_clean;
use crate::arch::spread::{Cells, Target};
use crate::model::ids::Id;

type Cell = [i16; 8];

/// Having one shows that the processor has AVX2.
#[derive(Clone, Copy)]
pub struct Top8(());

impl Top8 {
    pub fn detect(top_k: usize) -> Option<Self> {
        (top_k == 8 && is_x86_feature_detected!("avx2")).then_some(Self(()))
    }

    /// As [`is_clean`].
    pub fn is_clean(self, ids: &[i16], followers: &[u16], num_experts: u16) -> bool {
        // SAFETY: `detect` saw AVX2.
        unsafe { is_clean_avx2(ids, followers, num_experts) }
    }

    /// As `Spread::write`, for layers that are all MoE.
    pub fn spread<D: Id>(self, tile: &[i16], cells: Cells<'_>, target: Target<'_, '_, D>, num_experts: u16) -> bool {
        // SAFETY: `detect` saw AVX2.
        unsafe { spread_avx2(tile, cells, target, num_experts) }
    }
}

/// Sets a lane of a cell that holds an id twice. Rotating a cell by 1, 2, 3 and 4 lanes brings each of its
/// 28 pairs of ids together.
#[inline]
#[target_feature(enable = "avx2")]
fn repeats(cells: __m256i) -> __m256i {
    let equal = |rotated| _mm256_cmpeq_epi16(cells, rotated);
    let near =
        _mm256_or_si256(equal(_mm256_alignr_epi8::<2>(cells, cells)), equal(_mm256_alignr_epi8::<4>(cells, cells)));
    let far =
        _mm256_or_si256(equal(_mm256_alignr_epi8::<6>(cells, cells)), equal(_mm256_alignr_epi8::<8>(cells, cells)));
    _mm256_or_si256(near, far)
}

#[inline]
#[target_feature(enable = "avx2")]
fn verdict(highest: __m256i, repeated: __m256i, num_experts: u16) -> bool {
    // As unsigned, -1 is above every expert.
    let highest = cast::<_, [u16; 16]>(highest).into_iter().fold(0, u16::max);
    highest < num_experts && _mm256_testz_si256(repeated, repeated) == 1
}

#[target_feature(enable = "avx2")]
fn is_clean_avx2(ids: &[i16], followers: &[u16], num_experts: u16) -> bool {
    let (pairs, last) = ids.as_chunks::<16>();
    let (mut highest, mut repeated) = (_mm256_setzero_si256(), _mm256_setzero_si256());
    for (&pair, &followers) in pairs.iter().zip(followers.as_chunks::<16>().0) {
        highest = _mm256_max_epu16(highest, cast(pair));
        // A cell's first id has followers unless its layer is dense.
        let is_moe = _mm256_shuffle_epi8(cast(followers), _mm256_setzero_si256());
        repeated = _mm256_or_si256(repeated, _mm256_and_si256(repeats(cast(pair)), is_moe));
    }
    verdict(highest, repeated, num_experts)
        && (last.is_empty() || is_clean(last, &followers[ids.len() - last.len()..], 8, num_experts))
}

#[target_feature(enable = "avx2")]
fn spread_avx2<D: Id>(tile: &[i16], cells: Cells<'_>, target: Target<'_, '_, D>, num_experts: u16) -> bool {
    let Target { layers, ids, bypass_cache, upcoming } = target;
    let (mut highest, mut repeated) = (_mm256_setzero_si256(), _mm256_setzero_si256());
    // Every start and width is a whole number of cells.
    let (tile, width, count) = (tile.as_chunks::<8>().0, cells.width / 8, layers.len());
    for (index, (layer, start)) in layers.iter_mut().zip(cells.starts).enumerate() {
        prefetch_share(upcoming, index, count);
        let (column, out) = (&tile[start / 8..], layer[ids.clone()].as_chunks_mut::<8>().0);
        let streams = bypass_cache && size_of::<D>() > 1 && out.as_ptr().addr().is_multiple_of(16);
        let mut store = |first: Cell, second: Cell, out: &mut [[D; 8]]| {
            highest = _mm256_max_epu16(highest, cast([first, second]));
            repeated = _mm256_or_si256(repeated, repeats(cast([first, second])));
            for (cell, out) in [first, second].into_iter().zip(out) {
                if streams {
                    // SAFETY: `streams` checked the width of `D` and the alignment of the first cell, which
                    // the others keep. The fence below comes before any other access.
                    unsafe { stream_cell(cell, out) }
                } else {
                    *out = cell.map(D::from_i16);
                }
            }
        };
        let (pairs, odd) = out.as_chunks_mut::<2>();
        for (pair, out) in pairs.iter_mut().enumerate() {
            store(column[2 * pair * width], column[(2 * pair + 1) * width], out);
        }
        if !odd.is_empty() {
            let last = column[2 * pairs.len() * width];
            store(last, last, odd);
        }
    }
    _mm_sfence();
    verdict(highest, repeated, num_experts)
}
