//! Strict base64, read at any offset.
//!
//! Four characters (a group) hold three bytes, so byte `n` lies in group `n / 3`, which begins at
//! character `n / 3 * 4`. For example, to read the 9 bytes from offset 4:
//!
//! ```text
//! group        0       1       2       3       4
//! characters   0-3     4-7     8-11    12-15   16-19
//! bytes        0 1 2   3 4 5   6 7 8   9 10 11 12 13 14
//! wanted                 ^ ^   ^ ^ ^   ^ ^  ^  ^
//!                        head  middle          tail
//! ```
//!
//! The middle is whole groups, and is decoded straight into place. The head and the tail are parts of
//! a group, so that group is decoded aside and the wanted bytes are copied.

use std::ops::Range;

use base64::{DecodeError, DecodeSliceError};

use crate::arch::decode_base64;
use crate::{Error, Memory, Result, error, fail};

/// Bytes decoded at a time. With its text and its output, a block stays in the L1 cache.
pub const BLOCK_BYTES: usize = 12 << 10;
pub const BLOCK_CHARS: usize = BLOCK_BYTES / 3 * 4;

pub fn encoded_len(bytes: usize) -> usize {
    bytes.div_ceil(3) * 4
}

/// The base64 text that runs from `start` to the end of `memory`.
#[derive(Clone, Copy)]
pub struct Base64Text<'a> {
    pub memory: &'a dyn Memory,
    pub start: usize,
}

impl Base64Text<'_> {
    pub fn chars(self) -> usize {
        self.memory.size() - self.start
    }

    /// How many bytes the text holds. Only its length and its padding are checked.
    pub fn decoded_len(self) -> Result<usize> {
        let chars = self.chars();
        if !chars.is_multiple_of(4) {
            fail!(
                Format,
                "invalid base64: its length must be a multiple of 4, got {chars} characters. \
                 The text is cut off, unpadded or has line breaks"
            );
        }
        if chars == 0 {
            return Ok(0);
        }
        let mut last = [0; 2];
        self.memory.copy_to(self.memory.size() - 2, &mut last);
        Ok(chars / 4 * 3 - last.iter().rev().take_while(|&&char| char == b'=').count())
    }

    /// Fills `out` from byte `offset` of the decoded text. The range must be within its length.
    pub fn read(self, offset: usize, out: &mut [u8]) -> Result<()> {
        if let Some(decoded) = self.memory.decoded_at(self.start + offset / 3 * 4)
            && decoded.prefix == self.start
            && decoded.bytes().start <= offset
            && offset + out.len() <= decoded.bytes().end
        {
            decoded.restore(offset, out);
            return Ok(());
        }
        let (head, rest) = out.split_at_mut(out.len().min((3 - offset % 3) % 3));
        let (middle, tail) = rest.split_at_mut(rest.len() / 3 * 3);
        self.read_within_group(offset, head)?;
        let mut offset = offset + head.len();
        for block in middle.chunks_mut(BLOCK_BYTES) {
            let groups = offset / 3..(offset + block.len()) / 3;
            if self.decode_groups(groups.clone(), block)? != block.len() {
                return Err(self.early_padding(groups.end));
            }
            offset += block.len();
        }
        self.read_within_group(offset, tail)
    }

    fn read_within_group(self, offset: usize, out: &mut [u8]) -> Result<()> {
        if out.is_empty() {
            return Ok(());
        }
        let (group, mut bytes) = (offset / 3, [0; 3]);
        let decoded = self.decode_groups(group..group + 1, &mut bytes)?;
        if decoded < 3 && (group + 1) * 4 < self.chars() {
            return Err(self.early_padding(group + 1));
        }
        out.copy_from_slice(&bytes[offset % 3..][..out.len()]);
        Ok(())
    }

    /// Decodes at most a block of four-character groups, and returns how many bytes they held.
    fn decode_groups(self, groups: Range<usize>, out: &mut [u8]) -> Result<usize> {
        let chars = self.start + groups.start * 4..self.start + groups.end * 4;
        match self.memory.stable() {
            Some(text) => decode_base64(&text[chars.clone()], out),
            None => self.decode_copy(chars.clone(), out),
        }
        .map_err(|error| invalid(error, chars.start))
    }

    // Not inlined, so that only this path pays for the large stack frame.
    #[inline(never)]
    fn decode_copy(self, chars: Range<usize>, out: &mut [u8]) -> Result<usize, DecodeSliceError> {
        let text = &mut [0; BLOCK_CHARS][..chars.len()];
        self.memory.copy_to(chars.start, text);
        decode_base64(text, out)
    }

    fn early_padding(self, groups_read: usize) -> Error {
        let offset = self.start + groups_read * 4 - 1;
        error!(Format, "invalid base64: padding before the end of the text, at offset {offset}")
    }
}

fn invalid(error: DecodeSliceError, base: usize) -> Error {
    match error {
        DecodeSliceError::DecodeError(DecodeError::InvalidByte(offset, byte)) => {
            error!(Format, "invalid base64: unexpected '{}' at offset {}", byte.escape_ascii(), base + offset)
        }
        _ => error!(Format, "invalid base64: a malformed last group at or after offset {base}"),
    }
}
