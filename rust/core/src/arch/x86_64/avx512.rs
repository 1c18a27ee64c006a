//! The kernel for AVX-512 VBMI, whose byte permutes look a character up in one step.

use std::arch::x86_64::*;

use super::common::{ALPHABET, Line, PREFETCH_DISTANCE};

pub fn is_supported() -> bool {
    is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512vbmi")
}

/// The value of each ASCII character, with the top bit set if it is not base64.
const SEXTETS: [u8; 128] = {
    let (mut table, mut value) = ([0x80; 128], 0);
    while value < 64 {
        table[ALPHABET[value] as usize] = value as u8;
        value += 1;
    }
    table
};

/// For each of 192 decoded bytes, its place in the two vectors of 24-bit groups that its line draws on.
const GATHER: [u8; 192] = {
    let (mut table, mut byte) = ([0; 192], 0);
    while byte < 192 {
        table[byte] = (byte / 3 * 4 + 2 - byte % 3 - byte / 64 * 64) as u8;
        byte += 1;
    }
    table
};

/// 256 characters as 192 bytes. Sets a top bit in `faults` for any character that is not base64.
#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512vbmi")]
fn decode_lines(text: &[u8; 256], faults: &mut __m512i) -> [__m512i; 3] {
    let [low, high]: [__m512i; 2] = bytemuck::cast(SEXTETS);
    let gather: [__m512i; 3] = bytemuck::cast(GATHER);
    let mut groups: [__m512i; 4] = bytemuck::cast(*text);
    for (line, chars) in groups.iter_mut().enumerate() {
        _mm_prefetch::<_MM_HINT_T1>(text.as_ptr().wrapping_add(PREFETCH_DISTANCE + 64 * line).cast());
        let sextets = _mm512_permutex2var_epi8(low, *chars, high);
        *faults = _mm512_or_si512(*faults, _mm512_or_si512(*chars, sextets));
        let pairs = _mm512_maddubs_epi16(sextets, _mm512_set1_epi16(1 << 8 | 1 << 6));
        *chars = _mm512_madd_epi16(pairs, _mm512_set1_epi32(1 << 16 | 1 << 12));
    }
    [
        _mm512_permutex2var_epi8(groups[0], gather[0], groups[1]),
        _mm512_permutex2var_epi8(groups[1], gather[1], groups[2]),
        _mm512_permutex2var_epi8(groups[2], gather[2], groups[3]),
    ]
}

/// Decodes ids that take `WIDTH` bytes on the wire to int16.
#[target_feature(enable = "avx512f,avx512bw,avx512vbmi")]
pub fn to_int16<const WIDTH: usize>(
    text: &[u8],
    out: &mut [Line],
    bias: u16,
    highest: u16,
    bypass_cache: bool,
) -> bool {
    let (mut faults, mut largest) = (_mm512_setzero_si512(), _mm512_setzero_si512());
    for (text, out) in text.as_chunks::<256>().0.chunks_exact(WIDTH).zip(out.as_chunks_mut::<6>().0) {
        let mut bytes = [_mm512_setzero_si512(); 12];
        for (text, bytes) in text.iter().zip(bytes.as_chunks_mut::<3>().0) {
            *bytes = decode_lines(text, &mut faults);
        }
        for (index, line) in out.iter_mut().enumerate() {
            let ids = match WIDTH {
                1 if index % 2 == 0 => _mm512_cvtepu8_epi16(_mm512_castsi512_si256(bytes[index / 2])),
                1 => _mm512_cvtepu8_epi16(_mm512_extracti64x4_epi64::<1>(bytes[index / 2])),
                2 => bytes[index],
                _ => _mm512_permutexvar_epi64(
                    _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7),
                    _mm512_packs_epi32(bytes[2 * index], bytes[2 * index + 1]),
                ),
            };
            largest = _mm512_max_epu16(largest, _mm512_add_epi16(ids, _mm512_set1_epi16(bias as i16)));
            store(line, ids, bypass_cache);
        }
    }
    if bypass_cache {
        _mm_sfence();
    }
    _mm512_movepi8_mask(faults) == 0
        && _mm512_cmpgt_epu16_mask(largest, _mm512_set1_epi16((highest + bias) as i16)) == 0
}

/// Decodes ids that take one byte on the wire to uint8.
#[target_feature(enable = "avx512f,avx512bw,avx512vbmi")]
pub fn to_bytes(text: &[u8], out: &mut [Line], _bias: u16, highest: u16, bypass_cache: bool) -> bool {
    let (mut faults, mut largest) = (_mm512_setzero_si512(), _mm512_setzero_si512());
    for (text, out) in text.as_chunks::<256>().0.iter().zip(out.as_chunks_mut::<3>().0) {
        for (line, bytes) in out.iter_mut().zip(decode_lines(text, &mut faults)) {
            largest = _mm512_max_epu8(largest, bytes);
            store(line, bytes, bypass_cache);
        }
    }
    if bypass_cache {
        _mm_sfence();
    }
    _mm512_movepi8_mask(faults) == 0 && _mm512_cmpgt_epu8_mask(largest, _mm512_set1_epi8(highest as i8)) == 0
}

#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512vbmi")]
fn store(line: &mut Line, value: __m512i, bypass_cache: bool) {
    if bypass_cache {
        // SAFETY: `line` is 64 aligned bytes that we own. Each kernel ends in a fence, which comes before
        // any other access to them.
        unsafe { _mm512_stream_si512(std::ptr::from_mut(line).cast(), value) }
    } else {
        *line = bytemuck::cast(value);
    }
}
