//! Decoded ids that take the place of their base64 text, so that the text need not be kept.
//!
//! Ids are read from it directly. Header checks and error messages need characters, so those are encoded again on
//! demand.

use std::ops::Range;

use crate::arch::encode_base64;
use crate::model::fallible::try_push;
use crate::wire::decoded::DecodedIds;
use crate::{Memory, Result};

pub enum Segment {
    Text(Vec<u8>),
    /// Whole base64 groups. The ids may also cover some of the text on either side.
    Ids(DecodedIds),
    /// Text past `max_seq_len`. Only its last two characters are kept, which may be base64 padding.
    Dropped {
        last: [u8; 2],
    },
}

#[derive(Default)]
pub struct DecodedText {
    /// Each segment, with the range of characters that it replaces.
    segments: Vec<(Range<usize>, Segment)>,
}

impl DecodedText {
    pub fn push(&mut self, chars: usize, segment: Segment) -> Result<()> {
        let start = self.size();
        try_push(&mut self.segments, (start..start + chars, segment))
    }
}

impl Memory for DecodedText {
    fn size(&self) -> usize {
        self.segments.last().map_or(0, |(chars, _)| chars.end)
    }

    fn stable(&self) -> Option<&[u8]> {
        None
    }

    fn copy_to(&self, offset: usize, out: &mut [u8]) {
        assert!(offset + out.len() <= self.size(), "read past the end of a text");
        for (chars, segment) in &self.segments {
            let wanted = chars.start.max(offset)..chars.end.min(offset + out.len());
            if wanted.is_empty() {
                continue;
            }
            let out = &mut out[wanted.start - offset..wanted.end - offset];
            match segment {
                Segment::Text(text) => out.copy_from_slice(&text[wanted.start - chars.start..][..out.len()]),
                Segment::Ids(decoded) => encode_again(decoded, wanted.start - decoded.prefix, out),
                Segment::Dropped { last } => {
                    // '?' is not base64, so dropped text can never be decoded as ids.
                    out.fill(b'?');
                    let known = last.iter().rev().skip(chars.end - wanted.end);
                    out.iter_mut().rev().zip(known).for_each(|(slot, &char)| *slot = char);
                }
            }
        }
    }

    fn decoded_at(&self, offset: usize) -> Option<&DecodedIds> {
        let mut found = None;
        for (chars, segment) in &self.segments {
            if let Segment::Ids(decoded) = segment
                && (found.is_none() || chars.start <= offset)
            {
                found = Some(decoded);
            }
        }
        found
    }
}

/// Fills `out` with the base64 from its character `offset` on.
fn encode_again(decoded: &DecodedIds, mut offset: usize, out: &mut [u8]) {
    const GROUPS: usize = 256;
    // A chunk may begin and end within a group, so there is room for one more.
    let (mut bytes, mut text) = ([0; 3 * (GROUPS + 1)], [0; 4 * (GROUPS + 1)]);
    for out in out.chunks_mut(4 * GROUPS) {
        let groups = offset / 4..(offset + out.len()).div_ceil(4);
        let (bytes, text) = (&mut bytes[..3 * groups.len()], &mut text[..4 * groups.len()]);
        decoded.restore(3 * groups.start, bytes);
        encode_base64(bytes, text);
        out.copy_from_slice(&text[offset % 4..][..out.len()]);
        offset += out.len();
    }
}
