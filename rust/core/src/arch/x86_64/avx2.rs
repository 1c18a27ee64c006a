//! The kernel for AVX2. Its tables have 16 entries, so a character is looked up by each of its nibbles,
//! as Muła and Lemire describe.
//!
//! Moving bytes between the halves of a vector is slow, so each half decodes its own run of ids.

use std::arch::x86_64::*;

use super::common::{ALPHABET, Line, PREFETCH_DISTANCE};

pub fn is_supported() -> bool {
    is_x86_feature_detected!("avx2")
}

/// Each table is repeated, because AVX2 shuffles each 128-bit half of a vector separately.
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

/// A shuffle that puts `count` bytes of four 24-bit groups, from byte `first` on, at `place`, `stride` apart.
/// Both ends wrap around, and the other bytes become zero.
const fn gather(first: usize, count: usize, place: usize, stride: usize) -> [[u8; 16]; 2] {
    let (mut table, mut index) = ([0x80; 16], 0);
    while index < count {
        let byte = (first + index) % 12;
        table[(place + index * stride) % 16] = (byte / 3 * 4 + 2 - byte % 3) as u8;
        index += 1;
    }
    [table; 2]
}

#[inline]
#[target_feature(enable = "avx2")]
fn both(left: [u8; 16], right: [u8; 16]) -> __m256i {
    _mm256_setr_m128i(bytemuck::cast(left), bytemuck::cast(right))
}

/// The 12 bits of each two characters. Sets a bit in `faults` for any character that is not base64.
#[inline]
#[target_feature(enable = "avx2")]
fn decode_pairs(chars: __m256i, faults: &mut __m256i) -> __m256i {
    let high = _mm256_and_si256(_mm256_srli_epi32::<4>(chars), _mm256_set1_epi8(15));
    let allowed = _mm256_shuffle_epi8(bytemuck::cast(TABLES.allowed), chars);
    let bit = _mm256_shuffle_epi8(bytemuck::cast(TABLES.bits), high);
    *faults = _mm256_or_si256(*faults, _mm256_andnot_si256(allowed, bit));
    let offset = _mm256_shuffle_epi8(bytemuck::cast(TABLES.offsets), high);
    let sextets = _mm256_min_epu8(_mm256_add_epi8(chars, offset), _mm256_set1_epi8(63));
    _mm256_maddubs_epi16(sextets, _mm256_set1_epi16(1 << 8 | 1 << 6))
}

/// 16 characters for each half, as 24-bit groups.
#[inline]
#[target_feature(enable = "avx2")]
fn decode_groups(left: [u8; 16], right: [u8; 16], faults: &mut __m256i) -> __m256i {
    _mm256_madd_epi16(decode_pairs(both(left, right), faults), _mm256_set1_epi32(1 << 16 | 1 << 12))
}

/// 128 characters for each half, as 24 int32 ids that are expected to be below 256, as SGLang sends most models'.
///
/// Three bytes in four are then zero. 16 characters hold three ids, and read `xxAAAyyAAAzzAAAA`. So only six are
/// decoded, and the others are compared with 'A'. Of its 12 bits, `xx` has the id in the highest 8, `yy` in the
/// middle ones and `zz` in the lowest. A bit below the id is a fault, and one above it makes the id too large.
#[inline]
#[target_feature(enable = "avx2")]
fn decode_small_ids(left: &[[u8; 16]], right: &[[u8; 16]], faults: &mut __m256i) -> [__m256i; 3] {
    const ID_CHARS: [u8; 6] = [0, 1, 5, 6, 10, 11];
    struct Picks {
        /// For each 16 characters: what puts their six after those of the 16 before, wrapping around.
        shuffles: [[[u8; 16]; 2]; 8],
        /// A mask of the other ten.
        others: [[u8; 16]; 2],
        /// For each id: what moves it to the highest 8 of its 12 bits.
        factors: [[[i16; 8]; 2]; 3],
    }
    const PICKS: Picks = {
        let (mut shuffles, mut others, mut factors) = ([[[0x80; 16]; 2]; 8], [[0xff; 16]; 2], [[[0; 8]; 2]; 3]);
        let mut index = 0;
        while index < 96 {
            let (half, char) = (index / 48, index % 48);
            shuffles[char / 6][half][char % 16] = ID_CHARS[char % 6];
            others[half][ID_CHARS[char % 6] as usize] = 0;
            factors[char / 16][half][char / 2 % 8] = [1, 4, 16][char / 2 % 3];
            index += 1;
        }
        Picks { shuffles, others, factors }
    };
    let (mut picked, mut not_a): ([__m256i; 8], _) = (bytemuck::cast(PICKS.shuffles), _mm256_setzero_si256());
    for (index, slot) in picked.iter_mut().enumerate() {
        let chars = both(left[index], right[index]);
        not_a = _mm256_or_si256(not_a, _mm256_xor_si256(chars, _mm256_set1_epi8(b'A' as i8)));
        *slot = _mm256_shuffle_epi8(chars, *slot);
    }
    let [a, b, c, d, e, f, g, h] = picked;
    let mut ids = [
        _mm256_blend_epi32::<0x88>(_mm256_or_si256(a, b), c),
        _mm256_or_si256(_mm256_or_si256(d, e), _mm256_blend_epi32::<0xcc>(c, f)),
        _mm256_blend_epi32::<0x11>(_mm256_or_si256(g, h), f),
    ];
    let mut all_bits = _mm256_setzero_si256();
    for (slot, factors) in ids.iter_mut().zip(PICKS.factors) {
        let bits = _mm256_mullo_epi16(decode_pairs(*slot, faults), bytemuck::cast(factors));
        all_bits = _mm256_or_si256(all_bits, bits);
        *slot = _mm256_srli_epi16::<4>(bits);
    }
    let stray_bits = _mm256_and_si256(all_bits, _mm256_set1_epi16(15));
    *faults =
        _mm256_or_si256(*faults, _mm256_or_si256(stray_bits, _mm256_and_si256(not_a, bytemuck::cast(PICKS.others))));
    ids
}

/// 64 characters for each half, as bytes.
#[inline]
#[target_feature(enable = "avx2")]
fn decode_bytes(left: &[[u8; 16]], right: &[[u8; 16]], faults: &mut __m256i) -> [__m256i; 3] {
    const PLACES: [[[u8; 16]; 2]; 4] =
        [gather(0, 12, 0, 1), gather(0, 12, 12, 1), gather(0, 12, 8, 1), gather(0, 12, 4, 1)];
    let mut bytes: [__m256i; 4] = bytemuck::cast(PLACES);
    for (index, slot) in bytes.iter_mut().enumerate() {
        *slot = _mm256_shuffle_epi8(decode_groups(left[index], right[index], faults), *slot);
    }
    let [a, b, c, d] = bytes;
    [_mm256_blend_epi32::<0x88>(a, b), _mm256_blend_epi32::<0xcc>(b, c), _mm256_blend_epi32::<0xee>(c, d)]
}

/// 32 characters for each half, as bytes widened to 16 bits.
#[inline]
#[target_feature(enable = "avx2")]
fn decode_widened(left: &[[u8; 16]], right: &[[u8; 16]], faults: &mut __m256i) -> [__m256i; 3] {
    let (first, second) = (decode_groups(left[0], right[0], faults), decode_groups(left[1], right[1], faults));
    [
        _mm256_shuffle_epi8(first, bytemuck::cast(const { gather(0, 8, 0, 2) })),
        _mm256_shuffle_epi8(_mm256_blend_epi32::<0x33>(first, second), bytemuck::cast(const { gather(8, 8, 0, 2) })),
        _mm256_shuffle_epi8(second, bytemuck::cast(const { gather(4, 8, 0, 2) })),
    ]
}

/// Splits some text in two: one part for the vectors' left halves, and one for the right. Also prefetches.
#[inline]
#[target_feature(enable = "avx2")]
fn halves(text: &[[u8; 64]]) -> (&[[u8; 16]], &[[u8; 16]]) {
    for line in text {
        _mm_prefetch::<_MM_HINT_T1>(line.as_ptr().wrapping_add(PREFETCH_DISTANCE).cast());
    }
    text.as_flattened().as_chunks::<16>().0.split_at(2 * text.len())
}

/// 24 ids for each half, as int16.
#[inline]
#[target_feature(enable = "avx2")]
fn decode_ids<const WIDTH: usize, const SMALL: bool>(
    left: &[[u8; 16]],
    right: &[[u8; 16]],
    faults: &mut __m256i,
) -> [__m256i; 3] {
    match WIDTH {
        1 => decode_widened(left, right, faults),
        2 => decode_bytes(left, right, faults),
        _ if SMALL => decode_small_ids(left, right, faults),
        _ => {
            let ([a, b, c], [d, e, f]) =
                (decode_bytes(left, right, faults), decode_bytes(&left[4..], &right[4..], faults));
            [_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d), _mm256_packs_epi32(e, f)]
        }
    }
}

/// The three left halves, and then the three right ones.
#[inline]
#[target_feature(enable = "avx2")]
fn in_order([a, b, c]: [__m256i; 3]) -> [__m256i; 3] {
    [_mm256_permute2x128_si256::<0x20>(a, b), _mm256_blend_epi32::<0xf0>(c, a), _mm256_permute2x128_si256::<0x31>(b, c)]
}

/// Decodes ids that take `WIDTH` bytes on the wire to int16. With `SMALL`, `highest` must be below 256.
#[target_feature(enable = "avx2")]
pub fn to_int16<const WIDTH: usize, const SMALL: bool>(
    text: &[u8],
    out: &mut [Line],
    bias: u16,
    highest: u16,
    bypass_cache: bool,
) -> bool {
    let (mut faults, mut largest) = (_mm256_setzero_si256(), _mm256_setzero_si256());
    let out: &mut [[__m256i; 3]] = bytemuck::cast_slice_mut(out);
    for (text, out) in text.as_chunks::<64>().0.as_chunks::<WIDTH>().0.iter().zip(out) {
        let (left, right) = halves(text);
        for (slot, ids) in out.iter_mut().zip(in_order(decode_ids::<WIDTH, SMALL>(left, right, &mut faults))) {
            let biased = if WIDTH == 1 { ids } else { _mm256_add_epi16(ids, _mm256_set1_epi16(bias as i16)) };
            largest = _mm256_max_epu16(largest, biased);
            store(slot, ids, bypass_cache);
        }
    }
    let excess = _mm256_subs_epu16(largest, _mm256_set1_epi16((highest + bias) as i16));
    finish(faults, excess, bypass_cache)
}

/// Decodes ids that take one byte on the wire to uint8.
#[target_feature(enable = "avx2")]
pub fn to_bytes(text: &[u8], out: &mut [Line], _bias: u16, highest: u16, bypass_cache: bool) -> bool {
    let (mut faults, mut largest) = (_mm256_setzero_si256(), _mm256_setzero_si256());
    let out: &mut [[__m256i; 3]] = bytemuck::cast_slice_mut(out);
    for (text, out) in text.as_chunks::<64>().0.as_chunks::<2>().0.iter().zip(out) {
        let (left, right) = halves(text);
        for (slot, bytes) in out.iter_mut().zip(in_order(decode_bytes(left, right, &mut faults))) {
            largest = _mm256_max_epu8(largest, bytes);
            store(slot, bytes, bypass_cache);
        }
    }
    finish(faults, _mm256_subs_epu8(largest, _mm256_set1_epi8(highest as i8)), bypass_cache)
}

/// Decodes ids that take `WIDTH` bytes on the wire to uint8. Read as unsigned, -1 is above `highest`.
#[target_feature(enable = "avx2")]
pub fn narrowed_to_bytes<const WIDTH: usize, const SMALL: bool>(
    text: &[u8],
    out: &mut [Line],
    _bias: u16,
    highest: u16,
    bypass_cache: bool,
) -> bool {
    let (mut faults, mut largest) = (_mm256_setzero_si256(), _mm256_setzero_si256());
    let out: &mut [[__m256i; 3]] = bytemuck::cast_slice_mut(out);
    for (text, out) in text.as_chunks::<64>().0.chunks_exact(2 * WIDTH).zip(out) {
        let (left, right) = halves(text);
        let [a, b, c] = decode_ids::<WIDTH, SMALL>(left, right, &mut faults);
        let [d, e, f] = decode_ids::<WIDTH, SMALL>(&left[2 * WIDTH..], &right[2 * WIDTH..], &mut faults);
        for ids in [a, b, c, d, e, f] {
            largest = _mm256_max_epu16(largest, ids);
        }
        let bytes = [_mm256_packus_epi16(a, b), _mm256_packus_epi16(c, d), _mm256_packus_epi16(e, f)];
        for (slot, bytes) in out.iter_mut().zip(in_order(bytes)) {
            store(slot, bytes, bypass_cache);
        }
    }
    finish(faults, _mm256_subs_epu16(largest, _mm256_set1_epi16(highest as i16)), bypass_cache)
}

#[inline]
#[target_feature(enable = "avx2")]
fn store(slot: &mut __m256i, value: __m256i, bypass_cache: bool) {
    if bypass_cache {
        // SAFETY: `slot` is 32 aligned bytes that we own. Each kernel ends in `finish`, whose fence comes
        // before any other access to them.
        unsafe { _mm256_stream_si256(slot, value) }
    } else {
        *slot = value;
    }
}

/// Runs the store fence, and returns whether all characters were base64 and all ids in range.
#[inline]
#[target_feature(enable = "avx2")]
fn finish(faults: __m256i, excess: __m256i, bypass_cache: bool) -> bool {
    if bypass_cache {
        _mm_sfence();
    }
    let wrong = _mm256_or_si256(faults, excess);
    _mm256_testz_si256(wrong, wrong) == 1
}
