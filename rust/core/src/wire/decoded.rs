//! Ids that stand in for the base64 text that they were decoded from.

use std::ops::Range;

use crate::arch::convert;
use crate::model::ids::with_id_type;
use crate::{IdType, View};

/// Every id was in range, so nothing was lost in converting it, and the wire's bytes can be had back.
#[derive(Clone)]
pub struct Decoded {
    /// Where the base64 begins in the text.
    pub prefix: usize,
    /// Where the first id lay among the bytes that the base64 holds.
    pub first_byte: usize,
    pub wire: IdType,
    pub stored: IdType,
    pub count: usize,
    /// No id is above this one.
    pub highest: i16,
    /// The ids. If they are all of a payload's, a row of zeros or the next payload's follow them.
    pub ids: View,
}

impl Decoded {
    /// Which of the base64's bytes these ids were.
    pub fn bytes(&self) -> Range<usize> {
        self.first_byte..self.first_byte + self.count * self.wire.width()
    }

    /// Fills `out` with the wire's bytes from `offset` on, which must all lie within [`Self::bytes`].
    pub fn restore(&self, offset: usize, out: &mut [u8]) {
        let (mut offset, width) = (offset - self.first_byte, self.wire.width());
        if self.wire == self.stored {
            return out.copy_from_slice(&self.ids.bytes()[offset..][..out.len()]);
        }
        const CHUNK: usize = 4096;
        // A chunk may begin and end within an id, so the scratch has room for two more.
        let mut scratch = [0u64; CHUNK / 8 + 2];
        for out in out.chunks_mut(CHUNK) {
            let ids = offset / width..(offset + out.len()).div_ceil(width);
            with_id_type!(self.wire, W => {
                let wire = bytemuck::cast_slice_mut::<_, W>(&mut scratch);
                match self.stored {
                    IdType::U8 => _ = convert(&self.ids.bytes()[ids], wire),
                    _ => _ = convert(&bytemuck::cast_slice::<_, i16>(self.ids.bytes())[ids], wire),
                }
            });
            out.copy_from_slice(&bytemuck::cast_slice(&scratch)[offset % width..][..out.len()]);
            offset += out.len();
        }
    }
}
