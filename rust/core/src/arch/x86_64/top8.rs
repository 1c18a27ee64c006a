//! AVX2 loops for a `top_k` of 8, which most large models have. A cell then fills half a register exactly.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::widen::{prefetch, share_of, stream_cell};
use crate::arch::loops::cells_are_valid;
use crate::arch::tile::{Target, Tile};
use crate::model::ids::Id;

type Cell = [i16; 8];

/// It can only be made on a processor that has AVX2.
#[derive(Clone, Copy)]
pub struct Top8(());

impl Top8 {
    pub fn detect(top_k: usize) -> Option<Self> {
        (top_k == 8 && is_x86_feature_detected!("avx2")).then_some(Self(()))
    }

    /// As [`cells_are_valid`].
    pub fn cells_are_valid(self, ids: &[i16], followers: &[u16], num_experts: u16) -> bool {
        // SAFETY: `detect` saw AVX2.
        unsafe { cells_are_valid_avx2(ids, followers, num_experts) }
    }

    /// As `Spread::write`.
    pub fn spread<D: Id>(self, tile: Tile<'_>, target: Target<'_, '_, D>, num_experts: u16) -> bool {
        // SAFETY: `detect` saw AVX2.
        unsafe { spread_avx2(tile, target, num_experts) }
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
fn is_valid(highest: __m256i, repeated: __m256i, num_experts: u16) -> bool {
    // As unsigned, -1 is above every expert.
    let highest = cast::<_, [u16; 16]>(highest).into_iter().fold(0, u16::max);
    highest < num_experts && _mm256_testz_si256(repeated, repeated) == 1
}

#[target_feature(enable = "avx2")]
fn cells_are_valid_avx2(ids: &[i16], followers: &[u16], num_experts: u16) -> bool {
    let (pairs, last) = ids.as_chunks::<16>();
    let (mut highest, mut repeated) = (_mm256_setzero_si256(), _mm256_setzero_si256());
    for (&pair, &followers) in pairs.iter().zip(followers.as_chunks::<16>().0) {
        highest = _mm256_max_epu16(highest, cast(pair));
        // A cell's first id has followers unless its layer is dense.
        let is_moe = _mm256_shuffle_epi8(cast(followers), _mm256_setzero_si256());
        repeated = _mm256_or_si256(repeated, _mm256_and_si256(repeats(cast(pair)), is_moe));
    }
    is_valid(highest, repeated, num_experts)
        && (last.is_empty() || cells_are_valid(last, &followers[ids.len() - last.len()..], 8, num_experts))
}

#[target_feature(enable = "avx2")]
fn spread_avx2<D: Id>(tile: Tile<'_>, target: Target<'_, '_, D>, num_experts: u16) -> bool {
    let Target { layers, ids, bypass_cache, upcoming } = target;
    let mut seen = Seen { highest: _mm256_setzero_si256(), repeated: _mm256_setzero_si256() };
    // Every start and width is a whole number of cells.
    let (cells, width, count) = (tile.ids.as_chunks::<8>().0, tile.width / 8, layers.len());
    for (index, (layer, start)) in layers.iter_mut().zip(tile.starts).enumerate() {
        let out = layer[ids.clone()].as_chunks_mut::<8>().0;
        let column = Column { tile: cells, width, index: start / 8, upcoming: share_of(upcoming, index, count) };
        if bypass_cache && size_of::<D>() > 1 && out.as_ptr().addr().is_multiple_of(16) {
            // SAFETY: `D` is wide enough, and the first cell is aligned, which the others keep. The fence
            // below comes before any other access.
            copy_column(column, out, &mut seen, |cell, out| unsafe { stream_wide(cell, out) });
        } else {
            copy_column(column, out, &mut seen, |cell, out| *out = cast::<_, Cell>(cell).map(D::from_i16));
        }
    }
    _mm_sfence();
    is_valid(seen.highest, seen.repeated, num_experts)
}

/// The cell at `index` in each row of a tile whose rows have `width` cells.
#[derive(Clone, Copy)]
struct Column<'a> {
    tile: &'a [Cell],
    width: usize,
    index: usize,
    /// What to prefetch while it is copied.
    upcoming: &'a [usize],
}

/// For each lane, the highest id so far, and whether a cell has repeated an id.
#[derive(Clone, Copy)]
struct Seen {
    highest: __m256i,
    repeated: __m256i,
}

#[inline]
#[target_feature(enable = "avx2")]
fn copy_column<D>(column: Column<'_>, out: &mut [[D; 8]], seen: &mut Seen, store: impl Fn(__m128i, &mut [D; 8])) {
    let (Column { tile, width, index, upcoming }, Seen { mut highest, mut repeated }) = (column, *seen);
    assert!(index < width && out.len() <= tile.len() / width, "the tile has a row for each cell of the output");
    // SAFETY: it is only called for rows of `out`, whose cells the assertion shows to be within `tile`.
    let load = |row: usize| unsafe { _mm_loadu_si128(tile.as_ptr().add(row * width + index).cast()) };
    let mut test = |first, second| {
        let both = _mm256_set_m128i(second, first);
        (highest, repeated) = (_mm256_max_epu16(highest, both), _mm256_or_si256(repeated, repeats(both)));
    };
    let (mut upcoming, (fours, rest)) = (upcoming.iter().copied(), out.as_chunks_mut::<4>());
    for (four, out) in fours.iter_mut().enumerate() {
        // Four cells fill a cache line, so at this rate the next tile arrives just as this one ends.
        upcoming.next().inspect(|&address| prefetch(address));
        let cells = [load(4 * four), load(4 * four + 1), load(4 * four + 2), load(4 * four + 3)];
        test(cells[0], cells[1]);
        test(cells[2], cells[3]);
        cells.into_iter().zip(out).for_each(|(cell, out)| store(cell, out));
    }
    upcoming.for_each(prefetch);
    for (row, out) in (4 * fours.len()..).zip(rest) {
        let cell = load(row);
        test(cell, cell);
        store(cell, out);
    }
    *seen = Seen { highest, repeated };
}

/// As [`stream_cell`], and with the same safety conditions. To int32 it widens with zeros, which takes fewer steps.
/// That is wrong only for a negative id, which fails the check anyway.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn stream_wide<D: Id>(cell: __m128i, out: &mut [D; 8]) {
    // SAFETY: eight ids of four bytes fill two registers, and the caller guarantees the rest.
    unsafe {
        if size_of::<D>() != 4 {
            return stream_cell(cast(cell), out);
        }
        let (out, zero) = (out.as_mut_ptr().cast::<__m128i>(), _mm_setzero_si128());
        _mm_stream_si128(out, _mm_unpacklo_epi16(cell, zero));
        _mm_stream_si128(out.add(1), _mm_unpackhi_epi16(cell, zero));
    }
}
