//! Base64 to checked ids in one vector pass: decode, widen or narrow, range-check and store.
//!
//! This is only a fast path. If anything is wrong it returns false, and the caller reads the same range again with
//! the base64 crate, which finds the exact error. A *step* is [`STEP_IDS`] ids, a whole number of vectors.

use super::common::Line;
use super::{avx2, avx512};
use crate::IdType;
use crate::arch::{STEP_CHARS, STEP_IDS};

type DecodeSteps = unsafe fn(text: &[u8], out: &mut [Line], bias: u16, highest: u16, bypass_cache: bool) -> bool;

/// A kernel that this processor can run, from one id type to another.
#[derive(Clone, Copy)]
pub struct Kernel {
    decode_steps: DecodeSteps,
    /// A faster one to try first if every id must be below 256.
    for_small_ids: Option<DecodeSteps>,
    wire: IdType,
    stored: IdType,
}

impl Kernel {
    pub fn detect(wire: IdType, stored: IdType) -> Option<Self> {
        Self::avx512(wire, stored).or_else(|| Self::avx2(wire, stored))
    }

    fn avx512(wire: IdType, stored: IdType) -> Option<Self> {
        let decode_steps: DecodeSteps = match (wire, stored) {
            (IdType::U8, IdType::I16) => avx512::to_int16::<1>,
            (IdType::U16 | IdType::I16, IdType::I16) => avx512::to_int16::<2>,
            (IdType::I32, IdType::I16) => avx512::to_int16::<4>,
            (IdType::U8, IdType::U8) => avx512::to_bytes,
            _ => return None,
        };
        avx512::is_supported().then_some(Self { decode_steps, for_small_ids: None, wire, stored })
    }

    fn avx2(wire: IdType, stored: IdType) -> Option<Self> {
        let decode_steps: DecodeSteps = match (wire, stored) {
            (IdType::U8, IdType::I16) => avx2::to_int16::<1, false>,
            (IdType::U16 | IdType::I16, IdType::I16) => avx2::to_int16::<2, false>,
            (IdType::I32, IdType::I16) => avx2::to_int16::<4, false>,
            (IdType::U8, IdType::U8) => avx2::to_bytes,
            (IdType::U16 | IdType::I16, IdType::U8) => avx2::narrowed_to_bytes::<2, false>,
            (IdType::I32, IdType::U8) => avx2::narrowed_to_bytes::<4, false>,
            _ => return None,
        };
        let for_small_ids: Option<DecodeSteps> = match (wire, stored) {
            (IdType::I32, IdType::I16) => Some(avx2::to_int16::<4, true>),
            (IdType::I32, IdType::U8) => Some(avx2::narrowed_to_bytes::<4, true>),
            _ => None,
        };
        avx2::is_supported().then_some(Self { decode_steps, for_small_ids, wire, stored })
    }

    /// Decodes whole steps. True if `text` is plain base64 of ids up to `highest`, all now in `out`. They
    /// may be -1 if both types are signed.
    ///
    /// `bypass_cache` uses non-temporal stores, which do not read the output's memory before overwriting it. They
    /// are only faster if the output is too large to stay in cache anyway.
    pub fn decode(self, text: &[u8], out: &mut [u8], highest: i16, bypass_cache: bool) -> bool {
        let steps = text.len() / (STEP_CHARS * self.wire.width());
        if (text.len(), out.len()) != (steps * STEP_CHARS * self.wire.width(), steps * STEP_IDS * self.stored.width()) {
            return false;
        }
        let Ok(out) = bytemuck::try_cast_slice_mut::<_, Line>(out) else { return false };
        // Narrowing int32 saturates, so an id that comes out as the largest int16 may have been larger.
        let highest = highest.min(if self.stored == IdType::U8 { u8::MAX.into() } else { i16::MAX - 1 }) as u16;
        // Adding 1 turns -1 into 0, so that one unsigned maximum checks both ends of the range.
        let bias = u16::from(matches!(self.wire, IdType::I16 | IdType::I32));
        let mut attempts = self.for_small_ids.filter(|_| highest < 256).into_iter().chain([self.decode_steps]);
        // SAFETY: the constructor found the features that these functions are compiled with.
        attempts.any(|decode_steps| unsafe { decode_steps(text, out, bias, highest, bypass_cache) })
    }
}

#[cfg(test)]
mod tests;
