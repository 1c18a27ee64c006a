//! The kernel for AVX2. Its tables have 16 entries, so a character is looked up by each of its nibbles.

use std::arch::x86_64::*;

use super::{ALPHABET, Line, PREFETCH_DISTANCE};

pub fn is_supported() -> bool {
    is_x86_feature_detected!("avx2")
}

/// Each table is repeated, because the two halves of a vector shuffle apart.
struct Tables {
    /// By low nibble: a bit for each high nibble that makes a base64 character with it.
    allowed: [u8; 32],
    /// By high nibble: its bit. Those beyond ASCII share the bit of 0, which is never allowed.
    bits: [u8; 32],
    /// By high nibble: what to add to a character for its value. That makes '/' 66, to be capped at 63.
    offsets: [u8; 32],
}

const TABLES: Tables = {
    let mut tables = Tables { allowed: [0; 32], bits: [1; 32], offsets: [0; 32] };
    let mut index = 0;
    while index < 128 {
        let (value, half) = (index % 64, index / 64 * 16);
        let char = ALPHABET[value];
        let (high, low) = (char as usize >> 4, char as usize & 15);
        tables.allowed[half + low] |= 1 << high;
        tables.bits[half + high] = 1 << high;
        if char != b'/' {
            tables.offsets[half + high] = (value as u8).wrapping_sub(char);
        }
        index += 1;
    }
    tables
};

/// Moves the 12 bytes of four 24-bit groups to the front of their half.
const SQUEEZE: [[u8; 16]; 2] = [[2, 1, 0, 6, 5, 4, 10, 9, 8, 14, 13, 12, 0, 0, 0, 0]; 2];

/// 32 characters as 24 bytes, in words 0 to 2 and 4 to 6. Sets a bit in `faults` for any that is not base64.
#[inline]
#[target_feature(enable = "avx2")]
fn decode_vector(chars: __m256i, faults: &mut __m256i) -> __m256i {
    let high = _mm256_and_si256(_mm256_srli_epi32::<4>(chars), _mm256_set1_epi8(15));
    let allowed = _mm256_shuffle_epi8(bytemuck::cast(TABLES.allowed), chars);
    let bit = _mm256_shuffle_epi8(bytemuck::cast(TABLES.bits), high);
    *faults = _mm256_or_si256(*faults, _mm256_andnot_si256(allowed, bit));
    let offset = _mm256_shuffle_epi8(bytemuck::cast(TABLES.offsets), high);
    let sextets = _mm256_min_epu8(_mm256_add_epi8(chars, offset), _mm256_set1_epi8(63));
    let pairs = _mm256_maddubs_epi16(sextets, _mm256_set1_epi16(1 << 8 | 1 << 6));
    let groups = _mm256_madd_epi16(pairs, _mm256_set1_epi32(1 << 16 | 1 << 12));
    _mm256_shuffle_epi8(groups, bytemuck::cast(SQUEEZE))
}

/// 128 characters as 96 bytes.
#[inline]
#[target_feature(enable = "avx2")]
fn decode_lines(text: &[u8; 128], faults: &mut __m256i) -> [__m256i; 3] {
    _mm_prefetch::<_MM_HINT_T1>(text.as_ptr().wrapping_add(PREFETCH_DISTANCE).cast());
    _mm_prefetch::<_MM_HINT_T1>(text.as_ptr().wrapping_add(PREFETCH_DISTANCE + 64).cast());
    let chars: [__m256i; 4] = bytemuck::cast(*text);
    // Each vector's six words are rotated to where they lie in the output.
    let a = _mm256_permutevar8x32_epi32(decode_vector(chars[0], faults), _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 3, 3));
    let b = _mm256_permutevar8x32_epi32(decode_vector(chars[1], faults), _mm256_setr_epi32(2, 4, 5, 6, 3, 3, 0, 1));
    let c = _mm256_permutevar8x32_epi32(decode_vector(chars[2], faults), _mm256_setr_epi32(5, 6, 3, 3, 0, 1, 2, 4));
    let d = _mm256_permutevar8x32_epi32(decode_vector(chars[3], faults), _mm256_setr_epi32(3, 3, 0, 1, 2, 4, 5, 6));
    [_mm256_blend_epi32::<0xc0>(a, b), _mm256_blend_epi32::<0xf0>(b, c), _mm256_blend_epi32::<0xfc>(c, d)]
}

#[target_feature(enable = "avx2")]
pub fn decode_steps<const WIDTH: usize>(
    text: &[u8],
    out: &mut [Line],
    bias: u16,
    highest: u16,
    bypass_cache: bool,
) -> bool {
    let (mut faults, mut largest) = (_mm256_setzero_si256(), _mm256_setzero_si256());
    let out: &mut [__m256i] = bytemuck::cast_slice_mut(out);
    for (text, out) in text.as_chunks::<128>().0.chunks_exact(WIDTH).zip(out.as_chunks_mut::<6>().0) {
        let mut bytes = [_mm256_setzero_si256(); 12];
        for (text, bytes) in text.iter().zip(bytes.as_chunks_mut::<3>().0) {
            *bytes = decode_lines(text, &mut faults);
        }
        for (index, slot) in out.iter_mut().enumerate() {
            let ids = match WIDTH {
                1 if index % 2 == 0 => _mm256_cvtepu8_epi16(_mm256_castsi256_si128(bytes[index / 2])),
                1 => _mm256_cvtepu8_epi16(_mm256_extracti128_si256::<1>(bytes[index / 2])),
                2 => bytes[index],
                _ => _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packs_epi32(
                    bytes[2 * index],
                    bytes[2 * index + 1],
                )),
            };
            largest = _mm256_max_epu16(largest, _mm256_add_epi16(ids, _mm256_set1_epi16(bias as i16)));
            if bypass_cache {
                // SAFETY: `slot` is 32 aligned bytes that we own, and the fence below comes before any
                // other access to them.
                unsafe { _mm256_stream_si256(slot, ids) }
            } else {
                *slot = ids;
            }
        }
    }
    if bypass_cache {
        _mm_sfence();
    }
    let excess = _mm256_subs_epu16(largest, _mm256_set1_epi16((highest + bias) as i16));
    let wrong = _mm256_or_si256(faults, excess);
    _mm256_testz_si256(wrong, wrong) == 1
}
