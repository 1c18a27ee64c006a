//! Widening with stores that bypass the cache, so that the output is not read before it is overwritten.

use std::arch::x86_64::{__m128i, _MM_HINT_T1, _mm_prefetch, _mm_sfence, _mm_stream_si128};

use crate::arch::convert;
use crate::model::ids::Id;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([__m128i; 4]);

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
            // SAFETY: every x86-64 processor has SSE, and a prefetch cannot fault at any address.
            unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
            *address = address.wrapping_add(size_of_val(ids));
        }
        let mut wide: [__m128i; 4] = bytemuck::Zeroable::zeroed();
        for (slot, &id) in bytemuck::cast_slice_mut::<_, D>(&mut wide).iter_mut().zip(ids) {
            *slot = D::from_i16(id);
        }
        for (slot, value) in line.0.iter_mut().zip(wide) {
            // SAFETY: `slot` is 16 aligned bytes that we own, and the fence below comes before any other access.
            unsafe { _mm_stream_si128(slot, value) }
        }
    }
    // SAFETY: every x86-64 processor has SSE.
    unsafe { _mm_sfence() }
}
