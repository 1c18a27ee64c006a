//! Guesses where long routing text ends, so that a body is read once and not twice.
//!
//! Searching for the closing quote would take about as long as decoding. So the parser jumps to where the text's
//! header says that it ends, or samples the text until it stops looking like base64. Base64 has no quotes, so
//! whatever is decoded later confirms the guess for free, and only the rest has to be searched. If a guess proves
//! wrong, the caller parses the body again without guessing.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::strings::{find_special, find_special_nearby};
use crate::Memory;
use crate::wire::declared::DeclaredShape;

/// Text that states no length is sampled, `PROBE` bytes every `STRIDE`. Shorter text is simply searched.
const STRIDE: usize = 32 << 10;
const PROBE: usize = 32;

/// The probable offset of the closing quote, if `rest` begins with long routing text.
pub fn guess_end(rest: &[u8], declared: impl FnOnce() -> Option<DeclaredShape>) -> Option<usize> {
    let is_base64 = |char: u8| char.is_ascii_alphanumeric() | (char == b'+') | (char == b'/');
    // Without an early exit, the test of a probe compiles to vector code.
    let is_text = |probe: &[u8; PROBE]| probe.iter().fold(true, |all, &char| all & is_base64(char));
    let probes_as_text = |offset: &usize| rest.get(*offset..).and_then(<[u8]>::first_chunk).is_some_and(is_text);
    if !probes_as_text(&STRIDE) || find_special_nearby(&rest[..STRIDE / 8]).is_some() {
        return None;
    }
    let end = match declared() {
        Some(declared) => declared.chars(),
        None => {
            let last = (STRIDE..).step_by(STRIDE).take_while(probes_as_text).last()?;
            last + find_special_nearby(&rest[last..])?
        }
    };
    (rest.get(end) == Some(&b'"')).then_some(end)
}

/// One routing text, read in place from its body. If its end was guessed, [`Self::confirm_end`] confirms that.
pub struct BodyText {
    body: Arc<dyn Memory>,
    range: Range<usize>,
    /// The start and end of the part that has been decoded, and so holds no quote.
    valid: [AtomicUsize; 2],
}

impl BodyText {
    /// `body` must be stable.
    pub fn new(body: Arc<dyn Memory>, range: Range<usize>) -> Self {
        Self { body, range, valid: Default::default() }
    }

    fn text(&self) -> &[u8] {
        &self.body.stable().expect("only a stable body is parsed")[self.range.clone()]
    }

    /// How much [`Self::confirm_end`] has to search.
    pub fn unconfirmed_len(&self) -> usize {
        self.size() - (self.valid[1].load(Relaxed) - self.valid[0].load(Relaxed))
    }

    /// Whether the text really has no quote or backslash before its guessed end.
    pub fn confirm_end(&self, threads: Option<usize>) -> bool {
        let (text, [start, end]) = (self.text(), self.valid.each_ref().map(|offset| offset.load(Relaxed)));
        find_special(&text[..start], threads).is_none() && find_special(&text[end..], threads).is_none()
    }
}

impl Memory for BodyText {
    fn size(&self) -> usize {
        self.range.len()
    }

    fn stable(&self) -> Option<&[u8]> {
        Some(self.text())
    }

    fn copy_to(&self, offset: usize, out: &mut [u8]) {
        out.copy_from_slice(&self.text()[offset..offset + out.len()]);
    }

    fn mark_as_base64(&self, range: Range<usize>) {
        if !range.is_empty() {
            self.valid[0].store(range.start, Relaxed);
            self.valid[1].store(range.end, Relaxed);
        }
    }
}
