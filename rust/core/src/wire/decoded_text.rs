//! Decoded ids that take the place of their base64 text, so that the text need not be kept.
//!
//! Header checks and errors want to see characters, so any part is encoded again on demand. Reading ids is direct.

use std::ops::Range;

use crate::arch::encode_base64;
use crate::model::fallible::try_push;
use crate::wire::decoded::Decoded;
use crate::{Memory, Result};

pub enum Run {
    Text(Vec<u8>),
    /// Whole base64 groups. The ids may also cover some of the text on either side.
    Ids(Decoded),
    /// Text that was not wanted, of which only the last characters are known.
    Dropped {
        last: [u8; 2],
    },
}

#[derive(Default)]
pub struct DecodedText {
    /// Each with the characters that it stands for.
    runs: Vec<(Range<usize>, Run)>,
}

impl DecodedText {
    pub fn push(&mut self, chars: usize, run: Run) -> Result<()> {
        let start = self.size();
        try_push(&mut self.runs, (start..start + chars, run))
    }
}

impl Memory for DecodedText {
    fn size(&self) -> usize {
        self.runs.last().map_or(0, |(chars, _)| chars.end)
    }

    fn stable(&self) -> Option<&[u8]> {
        None
    }

    fn copy_to(&self, offset: usize, out: &mut [u8]) {
        assert!(offset + out.len() <= self.size(), "read past the end of a text");
        for (chars, run) in &self.runs {
            let wanted = chars.start.max(offset)..chars.end.min(offset + out.len());
            if wanted.is_empty() {
                continue;
            }
            let out = &mut out[wanted.start - offset..wanted.end - offset];
            match run {
                Run::Text(text) => out.copy_from_slice(&text[wanted.start - chars.start..][..out.len()]),
                Run::Ids(decoded) => encode_again(decoded, wanted.start - decoded.prefix, out),
                Run::Dropped { last } => {
                    // No base64, so that dropped text can never pass for ids.
                    out.fill(b'?');
                    let known = last.iter().rev().skip(chars.end - wanted.end);
                    out.iter_mut().rev().zip(known).for_each(|(slot, &char)| *slot = char);
                }
            }
        }
    }

    fn decoded_at(&self, offset: usize) -> Option<&Decoded> {
        let mut found = None;
        for (chars, run) in &self.runs {
            if let Run::Ids(decoded) = run
                && (found.is_none() || chars.start <= offset)
            {
                found = Some(decoded);
            }
        }
        found
    }
}

/// Fills `out` with the base64 from its character `offset` on.
fn encode_again(decoded: &Decoded, mut offset: usize, out: &mut [u8]) {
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
