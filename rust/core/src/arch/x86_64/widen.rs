//! Widens ids with non-temporal stores. An ordinary store would first read the output's old bytes into the cache.

use std::arch::x86_64::{__m128i, _MM_HINT_T1, _mm_prefetch, _mm_sfence, _mm_stream_si128};

use super::common::Line;
use crate::arch::convert;
use crate::arch::tile::{Target, widen_layers};
use crate::model::ids::Id;

/// `from` and `to` must be equally long. As many bytes as `from` has are prefetched from `upcoming`, so
/// that reading the next block overlaps with writing this one.
pub fn widen_past_cache<D: Id>(from: &[i16], to: &mut [D], mut upcoming: Option<*const u8>) {
    let (head, lines, tail) = bytemuck::pod_align_to_mut::<D, Line>(to);
    let (first, rest) = from.split_at(head.len());
    let (middle, last) = rest.split_at(rest.len() - tail.len());
    convert(first, head);
    convert(last, tail);
    for (line, ids) in lines.iter_mut().zip(middle.chunks_exact(size_of::<Line>() / size_of::<D>())) {
        if let Some(address) = &mut upcoming {
            prefetch(address.addr());
            *address = address.wrapping_add(size_of_val(ids));
        }
        let mut wide: [__m128i; 4] = bytemuck::Zeroable::zeroed();
        for (slot, &id) in bytemuck::cast_slice_mut::<_, D>(&mut wide).iter_mut().zip(ids) {
            *slot = D::from_i16(id);
        }
        for (slot, value) in bytemuck::cast_mut::<_, [__m128i; 4]>(line).iter_mut().zip(wide) {
            // SAFETY: `slot` is 16 aligned bytes that we own, and the fence below comes before any other access.
            unsafe { _mm_stream_si128(slot, value) }
        }
    }
    // SAFETY: every x86-64 processor has SSE.
    unsafe { _mm_sfence() }
}

/// `from` is `[layers, rows, top_k]`, and may have more rows than the target takes.
pub fn widen_layers_past_cache<D: Id>(from: &[i16], target: Target<'_, '_, D>) {
    if size_of::<D>() == 1 {
        return widen_layers(from, target);
    }
    let count = target.layers.len();
    for (index, (from, layer)) in from.chunks_exact(from.len() / count).zip(target.layers).enumerate() {
        share_of(target.upcoming, index, count).iter().copied().for_each(prefetch);
        let to = &mut layer[target.ids.clone()];
        let (head, rest) = to.split_at_mut(to.as_ptr().align_offset(16).min(to.len()));
        let (cells, tail) = rest.as_chunks_mut::<8>();
        let (middle, last) = from[head.len()..].split_at(8 * cells.len());
        head.iter_mut().zip(from).chain(tail.iter_mut().zip(last)).for_each(|(slot, &id)| *slot = D::from_i16(id));
        for (out, &ids) in cells.iter_mut().zip(middle.as_chunks().0) {
            // SAFETY: `D` is wide enough, `cells` begins at a multiple of 16, and the fence below comes before
            // any other access to it.
            unsafe { stream_cell(ids, out) }
        }
    }
    // SAFETY: every x86-64 processor has SSE.
    unsafe { _mm_sfence() }
}

/// Stores eight ids past the cache.
///
/// # Safety
/// `D` must be at least two bytes wide, `out` must begin at a multiple of 16, and the thread must run a
/// store fence before anything else touches `out`.
#[inline(always)]
pub(super) unsafe fn stream_cell<D: Id>(ids: [i16; 8], out: &mut [D; 8]) {
    let mut wide: [__m128i; 4] = bytemuck::Zeroable::zeroed();
    for (slot, id) in bytemuck::cast_slice_mut::<_, D>(&mut wide).iter_mut().zip(ids) {
        *slot = D::from_i16(id);
    }
    for (index, &value) in wide[..size_of::<[D; 8]>() / 16].iter().enumerate() {
        // SAFETY: these 16 bytes lie within `out`. The caller guarantees their alignment and the fence.
        unsafe { _mm_stream_si128(out.as_mut_ptr().cast::<__m128i>().add(index), value) }
    }
}

/// The addresses to prefetch while layer `index` of `count` is written. One long burst of prefetches would stall.
#[inline]
pub(super) fn share_of(upcoming: &[usize], index: usize, count: usize) -> &[usize] {
    &upcoming[index * upcoming.len() / count..(index + 1) * upcoming.len() / count]
}

/// Starts loading the cache line at any address.
#[inline(always)]
pub fn prefetch(address: usize) {
    // SAFETY: every x86-64 processor has SSE, and a prefetch cannot fault at any address.
    unsafe { _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(address)) }
}
