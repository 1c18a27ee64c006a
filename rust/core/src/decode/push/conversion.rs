//! Decodes one stretch of arriving base64 into growing storage.

use super::id_buffer::IdBuffer;
use crate::arch::{Kernel, STEP_CHARS, STEP_IDS, convert, decode_base64};
use crate::decode::prefix::CommonPrefix;
use crate::model::ids::{Id, valid_ids, with_id_type};
use crate::runtime::storage::BEYOND_CACHE;
use crate::runtime::threads::{TASK_BYTES, Workers};
use crate::wire::base64::{BLOCK_BYTES, BLOCK_CHARS};
use crate::wire::decoded::DecodedIds;
use crate::{IdType, Result};

/// Steps that are decoded at a time while the ids are being compared, so that they are still in the cache for that.
const COMPARED_STEPS: usize = 64;

#[derive(Clone, Copy)]
pub struct Types {
    pub wire: IdType,
    pub stored: IdType,
    pub highest: i16,
}

impl Types {
    /// Stores the decoded bytes unchanged. For text whose id type is not known yet, or whose ids are out of range.
    pub const BYTES: Self = Self { wire: IdType::U8, stored: IdType::U8, highest: u8::MAX as i16 };

    /// Decodes up to a block of text, drops `skipped` bytes, and stores the whole ids that follow. Returns
    /// their number, or `None` if the text is not base64 or an id is out of range.
    fn decode_block(self, text: &[u8], skipped: usize, out: &mut [u8]) -> Option<usize> {
        let mut scratch = [0u64; BLOCK_BYTES / 8 + 1];
        // Shifted so that the first id is aligned.
        let bytes = &mut bytemuck::cast_slice_mut::<_, u8>(&mut scratch)[skipped.wrapping_neg() % 8..];
        let count = decode_base64(text, bytes).ok()?.checked_sub(skipped)? / self.wire.width();
        let bytes = &bytes[skipped..][..count * self.wire.width()];
        let is_valid = with_id_type!(self.wire, W => match self.stored {
            IdType::U8 => self.store::<W, u8>(bytes, out),
            _ => self.store::<W, i16>(bytes, out),
        });
        is_valid.then_some(count)
    }

    fn store<W: Id, S: Id>(self, bytes: &[u8], out: &mut [u8]) -> bool {
        if bytes.is_empty() {
            return true;
        }
        let (low, high) = convert::<W, S>(bytemuck::cast_slice(bytes), bytemuck::cast_slice_mut(out));
        let valid = valid_ids::<S>(self.highest.into());
        valid.contains(&low.into()) && valid.contains(&high.into())
    }
}

pub struct Conversion {
    pub types: Types,
    kernel: Option<Kernel>,
    buffer: IdBuffer,
}

impl Conversion {
    /// `comparison` is with the reply's earlier choices, if it has any.
    pub fn new(types: Types, expected_ids: Option<usize>, comparison: Option<CommonPrefix>) -> Result<Self> {
        let buffer = IdBuffer::new(expected_ids.map(|ids| ids.saturating_mul(types.stored.width())), comparison)?;
        Ok(Self { types, kernel: Kernel::detect(types.wire, types.stored), buffer })
    }

    /// Characters in one step, which is [`STEP_IDS`] ids. [`Self::decode_steps`] takes only whole steps.
    pub fn step_chars(&self) -> usize {
        STEP_CHARS * self.types.wire.width()
    }

    /// How many more steps fit without growing the storage.
    pub fn spare_steps(&self) -> usize {
        if self.buffer.is_comparing() { usize::MAX } else { self.buffer.spare() / self.types.stored.width() / STEP_IDS }
    }

    /// Decodes the short text before the first step or after the last. If it is invalid, adds nothing and
    /// returns false.
    pub fn decode_edge(&mut self, text: &[u8], skipped: usize) -> Result<bool> {
        let (types, bytes) = (self.types, (text.len() / 4 * 3).saturating_sub(skipped));
        let count =
            types.decode_block(text, skipped, self.buffer.room_for(bytes / types.wire.width() * types.stored.width())?);
        self.buffer.commit(count.unwrap_or(0) * types.stored.width())?;
        Ok(count.is_some())
    }

    /// Decodes whole steps, and returns how many characters that took: all of them, unless some were invalid.
    pub fn decode_steps(&mut self, text: &[u8], threads: Option<usize>) -> Result<usize> {
        let mut done = 0;
        while done < text.len() {
            let most = if self.buffer.is_comparing() { COMPARED_STEPS * self.step_chars() } else { text.len() };
            let end = text.len().min(done + most);
            done += self.decode_at_once(&text[done..end], threads)?;
            if done < end {
                break;
            }
        }
        Ok(done)
    }

    fn decode_at_once(&mut self, text: &[u8], threads: Option<usize>) -> Result<usize> {
        let Self { types, kernel, .. } = *self;
        let (step_chars, step_bytes) = (self.step_chars(), STEP_IDS * types.stored.width());
        let bypass_cache = self.buffer.capacity() >= BEYOND_CACHE;
        let out = self.buffer.room_for(text.len() / step_chars * step_bytes)?;
        let (workers, task_steps) = (Workers::new(threads, text.len() + out.len()), TASK_BYTES / step_chars);
        let tasks = text.chunks(task_steps * step_chars).zip(out.chunks_mut(task_steps * step_bytes)).enumerate();
        let first_invalid = workers.run(tasks, |(task, (text, out))| {
            if kernel.is_some_and(|kernel| kernel.decode(text, out, types.highest, bypass_cache)) {
                return Ok(());
            }
            let block_steps = BLOCK_CHARS / step_chars;
            let blocks = text.chunks(BLOCK_CHARS).zip(out.chunks_mut(block_steps * step_bytes));
            for (block, (text, out)) in blocks.enumerate() {
                // Padding before the end would make the count fall short.
                if types.decode_block(text, 0, out) != Some(text.len() / step_chars * STEP_IDS) {
                    return Err(task * task_steps + block * block_steps);
                }
            }
            Ok(())
        });
        let steps = first_invalid.err().unwrap_or(text.len() / step_chars);
        self.buffer.commit(steps * step_bytes)?;
        Ok(steps * step_chars)
    }

    /// `row_ids` is the size of a row, if it is known. Whole rows get a row of zeros after them.
    pub fn finish(self, prefix: usize, first_byte: usize, row_ids: Option<usize>) -> Result<DecodedIds> {
        let Types { wire, stored, highest } = self.types;
        let count = self.buffer.len() / stored.width();
        let zeros = row_ids.filter(|&ids| count > 0 && count.is_multiple_of(ids)).unwrap_or(0);
        let ids = self.buffer.finish(zeros * stored.width())?;
        Ok(DecodedIds { prefix, first_byte, wire, stored, count, highest, ids })
    }
}
