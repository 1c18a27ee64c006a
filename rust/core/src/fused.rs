//! Base64 to int16 in one AVX-512 pass: decode, widen or narrow, range-check and store.
//!
//! This is only a shortcut. It never explains a fault: it says that it is unsure, and the block
//! pipeline reads the same range again with the base64 crate.

use std::arch::x86_64::*;

use crate::IdType;

/// Ids that one step of the kernel writes, for any id type.
pub const STEP_IDS: usize = 192;
/// Where the output must begin, in bytes.
pub const ALIGNMENT: usize = 64;
const PREFETCH_DISTANCE: usize = 4096;

/// Proof that the processor has the instructions, for an id type that the kernel reads.
#[derive(Clone, Copy)]
pub struct Kernel(IdType);

impl Kernel {
    pub fn detect(id_type: IdType) -> Option<Self> {
        let supported = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vbmi");
        (supported && matches!(id_type, IdType::U8 | IdType::U16 | IdType::I16 | IdType::I32)).then_some(Self(id_type))
    }

    /// Decodes whole steps. True if `text` is plain base64 of ids from -1 to `highest`, all now in `out`.
    ///
    /// `bypass_cache` spares reading the output's memory before overwriting it. That pays only if the
    /// output is too large to stay in cache anyway.
    pub fn decode(self, text: &[u8], out: &mut [i16], highest: i16, bypass_cache: bool) -> bool {
        let Ok(out) = bytemuck::try_cast_slice_mut::<_, Line>(out) else { return false };
        if !out.len().is_multiple_of(6) || text.len() != out.len() / 6 * 256 * self.0.width() {
            return false;
        }
        // Narrowing saturates, so the largest int16 proves nothing.
        let highest = highest.min(i16::MAX - 1) as u16;
        // SAFETY: `detect` found the features that `decode_steps` is compiled with.
        unsafe {
            match self.0 {
                IdType::U8 => decode_steps::<1>(text, out, 0, highest, bypass_cache),
                IdType::U16 => decode_steps::<2>(text, out, 0, highest, bypass_cache),
                IdType::I16 => decode_steps::<2>(text, out, 1, highest, bypass_cache),
                _ => decode_steps::<4>(text, out, 1, highest, bypass_cache),
            }
        }
    }
}

/// A cache line of ids.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([i16; 32]);

/// The value of each ASCII character, with the top bit set if it is not base64.
const SEXTETS: [u8; 128] = {
    let alphabet = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    let (mut table, mut value) = ([0x80; 128], 0);
    while value < 64 {
        table[alphabet[value] as usize] = value as u8;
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

/// `bias` is 1 for a signed type: it turns -1 into 0, so that one unsigned maximum checks both ends.
#[target_feature(enable = "avx512f,avx512bw,avx512vbmi")]
fn decode_steps<const WIDTH: usize>(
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
            if bypass_cache {
                // SAFETY: `line` is 64 aligned bytes that we own, and the fence below comes before any
                // other access to them.
                unsafe { _mm512_stream_si512(std::ptr::from_mut(line).cast(), ids) }
            } else {
                *line = bytemuck::cast(ids);
            }
        }
    }
    if bypass_cache {
        _mm_sfence();
    }
    _mm512_movepi8_mask(faults) == 0
        && _mm512_cmpgt_epu16_mask(largest, _mm512_set1_epi16((highest + bias) as i16)) == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A kernel that always gave up would still decode correctly, only slowly.
    #[test]
    fn vouches_for_what_the_base64_crate_wrote() {
        for id_type in [IdType::U8, IdType::U16, IdType::I16, IdType::I32] {
            let Some(kernel) = Kernel::detect(id_type) else { return };
            let ids: Vec<i16> = (0..2 * STEP_IDS).map(|index| (index * 7 % 256) as i16).collect();
            let bytes: Vec<u8> =
                ids.iter().flat_map(|&id| i32::from(id).to_le_bytes().into_iter().take(id_type.width())).collect();
            let mut text = vec![0; crate::codec::encoded_len(bytes.len())];
            crate::codec::encode(&bytes, &mut text);
            for bypass_cache in [false, true] {
                let mut lines = [Line([0; 32]); 12];
                let out = bytemuck::cast_slice_mut(&mut lines);
                assert!(kernel.decode(&text, out, 255, bypass_cache));
                assert_eq!(out, ids);
                assert!(!kernel.decode(&text, out, 254, bypass_cache));
            }
        }
    }
}
