//! Ids that have been decoded, with a record of where in their base64 text they came from.

use std::ops::Range;

use crate::arch::convert;
use crate::model::ids::with_id_type;
use crate::{IdType, View};

/// Every id passed the range check, so the conversion lost nothing, and [`Self::restore`] can undo it.
#[derive(Clone)]
pub struct DecodedIds {
    /// Where the base64 begins in the text.
    pub prefix: usize,
    /// The offset of the first id in the decoded bytes, which may begin with a header.
    pub first_byte: usize,
    pub wire: IdType,
    pub stored: IdType,
    pub count: usize,
    /// No id is above this one.
    pub highest: i16,
    /// Begins with the `count` ids. After a complete payload comes a row of zeros, or the next payload's ids.
    pub ids: View,
}

impl DecodedIds {
    /// The range of the decoded bytes that these ids cover.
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
