//! Base64 to int16 in one vector pass: decode, widen or narrow, range-check and store.
//!
//! This is only a shortcut. It never explains a fault: it says that it is unsure, and the block
//! pipeline reads the same range again with the base64 crate.

use super::{avx2, avx512};
use crate::IdType;

pub const PREFETCH_DISTANCE: usize = 4096;
pub const ALPHABET: &[u8; 64] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

/// A cache line of ids.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct Line([i16; 32]);

type DecodeSteps = unsafe fn(text: &[u8], out: &mut [Line], bias: u16, highest: u16, bypass_cache: bool) -> bool;

/// A kernel that this processor can run, for one id type.
#[derive(Clone, Copy)]
pub struct Kernel {
    decode_steps: DecodeSteps,
    width: usize,
    /// 1 for a signed type: it turns -1 into 0, so that one unsigned maximum checks both ends.
    bias: u16,
}

impl Kernel {
    pub fn detect(id_type: IdType) -> Option<Self> {
        Self::supported(id_type).next()
    }

    /// Fastest first.
    fn supported(id_type: IdType) -> impl Iterator<Item = Self> {
        match id_type {
            IdType::U8 => Self::of_width::<1>(0),
            IdType::U16 => Self::of_width::<2>(0),
            IdType::I16 => Self::of_width::<2>(1),
            IdType::I32 => Self::of_width::<4>(1),
            _ => [None; 2],
        }
        .into_iter()
        .flatten()
    }

    fn of_width<const WIDTH: usize>(bias: u16) -> [Option<Self>; 2] {
        let kernel = |decode_steps| Self { decode_steps, width: WIDTH, bias };
        [
            avx512::is_supported().then(|| kernel(avx512::decode_steps::<WIDTH>)),
            avx2::is_supported().then(|| kernel(avx2::decode_steps::<WIDTH>)),
        ]
    }

    /// Decodes whole steps. True if `text` is plain base64 of ids from -1 to `highest`, all now in `out`.
    ///
    /// `bypass_cache` spares reading the output's memory before overwriting it. That pays only if the
    /// output is too large to stay in cache anyway.
    pub fn decode(self, text: &[u8], out: &mut [i16], highest: i16, bypass_cache: bool) -> bool {
        let Ok(out) = bytemuck::try_cast_slice_mut::<_, Line>(out) else { return false };
        if !out.len().is_multiple_of(6) || text.len() != out.len() / 6 * 256 * self.width {
            return false;
        }
        // Narrowing saturates, so the largest int16 proves nothing.
        let highest = highest.min(i16::MAX - 1) as u16;
        // SAFETY: `of_width` found the features that this function is compiled with.
        unsafe { (self.decode_steps)(text, out, self.bias, highest, bypass_cache) }
    }
}

/// Every kernel that the processor has, since the other tests reach only the fastest.
#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::{STEP_IDS, encode_base64};

    const IDS: usize = 2 * STEP_IDS;

    fn kernels() -> impl Iterator<Item = (IdType, Kernel)> {
        IdType::ALL.iter().flat_map(|&id_type| Kernel::supported(id_type).map(move |kernel| (id_type, kernel)))
    }

    fn ids(limit: usize) -> Vec<i32> {
        (0..IDS).map(|index| ((index * index * 31 + index * 7) % limit) as i32).collect()
    }

    fn encode(ids: &[i32], kernel: Kernel) -> Vec<u8> {
        let bytes: Vec<u8> = ids.iter().flat_map(|id| id.to_le_bytes().into_iter().take(kernel.width)).collect();
        let mut text = vec![0; bytes.len().div_ceil(3) * 4];
        encode_base64(&bytes, &mut text);
        text
    }

    fn decode(kernel: Kernel, text: &[u8], highest: i16, bypass_cache: bool) -> Option<Vec<i32>> {
        let mut lines = [Line([0; 32]); IDS / 32];
        let out = bytemuck::cast_slice_mut(&mut lines);
        kernel.decode(text, out, highest, bypass_cache).then(|| out.iter().map(|&id| id.into()).collect())
    }

    /// A kernel that always gave up would still decode correctly, only slowly.
    #[test]
    fn vouches_for_what_the_base64_crate_wrote() {
        for (id_type, kernel) in kernels() {
            let ids = ids(if id_type == IdType::U8 { 251 } else { 32_003 });
            let (text, highest) = (encode(&ids, kernel), *ids.iter().max().unwrap() as i16);
            for bypass_cache in [false, true] {
                assert_eq!(decode(kernel, &text, highest, bypass_cache).as_ref(), Some(&ids));
                assert_eq!(decode(kernel, &text, highest - 1, bypass_cache), None);
            }
        }
    }

    #[test]
    fn every_byte_at_every_offset() {
        for kernel in Kernel::supported(IdType::U8) {
            for offset in 0..256 {
                let mut text = encode(&ids(251), kernel);
                for byte in 0..=u8::MAX {
                    text[offset] = byte;
                    let encoded_again = decode(kernel, &text, 255, false).map(|ids| encode(&ids, kernel));
                    let is_base64 = byte.is_ascii_alphanumeric() || b"+/".contains(&byte);
                    assert_eq!(encoded_again.as_ref(), is_base64.then_some(&text), "{byte} at {offset}");
                }
            }
        }
    }

    #[test]
    fn an_extreme_id_at_every_index() {
        for (id_type, kernel) in kernels().filter(|(_, kernel)| kernel.width > 1) {
            let beyond_16_bits: &[i32] = if id_type == IdType::I32 { &[65_535, 65_536, i32::MIN] } else { &[] };
            for index in 0..IDS {
                for &extreme in [-1, -2, 300, 32_767, 32_768].iter().chain(beyond_16_bits) {
                    let mut ids = ids(251);
                    ids[index] = extreme;
                    let is_valid = extreme == -1 && id_type != IdType::U16;
                    assert_eq!(decode(kernel, &encode(&ids, kernel), 299, false), is_valid.then_some(ids));
                }
            }
        }
    }
}
