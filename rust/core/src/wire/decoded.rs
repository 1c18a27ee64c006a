//! Ids that have been decoded, with a record of where in their input they came from.

use std::ops::Range;

use crate::arch::convert;
use crate::model::ids::with_id_type;
use crate::wire::chain::ViewChain;
use crate::{IdType, Memory};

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
    pub ids: ViewChain,
}

impl DecodedIds {
    /// The range of the decoded bytes that these ids cover.
    pub fn bytes(&self) -> Range<usize> {
        self.first_byte..self.first_byte + self.count * self.wire.width()
    }

    /// Fills `out` with the wire's bytes from `offset` on, which must all lie within [`Self::bytes`].
    pub fn restore(&self, offset: usize, out: &mut [u8]) {
        let (mut offset, width, stored_width) = (offset - self.first_byte, self.wire.width(), self.stored.width());
        if self.wire == self.stored {
            return self.ids.copy_to(offset, out);
        }
        const CHUNK: usize = 4096;
        // A chunk may begin and end within an id, so the scratch has room for two more.
        let mut scratch = [0u64; CHUNK / 8 + 2];
        for out in out.chunks_mut(CHUNK) {
            let ids = offset / width..(offset + out.len()).div_ceil(width);
            with_id_type!(self.wire, W => {
                let mut wire = bytemuck::cast_slice_mut::<_, W>(&mut scratch);
                for slice in self.ids.slices(ids.start * stored_width..ids.end * stored_width) {
                    match self.stored {
                        IdType::U8 => _ = convert(slice, wire),
                        _ => _ = convert(bytemuck::cast_slice::<_, i16>(slice), wire),
                    }
                    wire = &mut wire[slice.len() / stored_width..];
                }
            });
            out.copy_from_slice(&bytemuck::cast_slice(&scratch)[offset % width..][..out.len()]);
            offset += out.len();
        }
    }
}

/// Stands in for raw ids. [`DecodedText`](super::decoded_text::DecodedText) does the same for base64.
impl Memory for DecodedIds {
    fn size(&self) -> usize {
        self.bytes().end
    }

    fn stable(&self) -> Option<&[u8]> {
        None
    }

    fn copy_to(&self, offset: usize, out: &mut [u8]) {
        self.restore(offset, out);
    }

    fn decoded_at(&self, _offset: usize) -> Option<&DecodedIds> {
        Some(self)
    }
}
