//! Finds where a JSON string ends, and unescapes it. The *special* bytes in a string are quote and backslash.

use std::borrow::Cow;
use std::ops::Range;

use jiter::Jiter;
use memchr::{memchr, memchr2, memchr2_iter};

use super::ParseError;
use crate::model::fallible::try_extend;
use crate::runtime::threads::{TASK_BYTES, Workers, ranges};
use crate::{LARGE_WORK, Result};

/// As [`find_special`], but only within the first [`LARGE_WORK`] bytes, and on this thread.
pub fn find_special_nearby(text: &[u8]) -> Option<usize> {
    memchr2(b'"', b'\\', &text[..text.len().min(LARGE_WORK)])
}

/// The offset of the first quote or backslash.
pub fn find_special(text: &[u8], threads: Option<usize>) -> Option<usize> {
    find_special_nearby(text).or_else(|| {
        let rest = text.len().min(LARGE_WORK)..text.len();
        // A match is reported as the task's error, because `run` returns the earliest error and skips later tasks.
        let search = |range: Range<usize>| match memchr2(b'"', b'\\', &text[range.clone()]) {
            Some(offset) => Err(range.start + offset),
            None => Ok(()),
        };
        Workers::new(threads, rest.len()).in_order().run(ranges(rest, TASK_BYTES), search).err()
    })
}

/// Unescapes a string that has been parsed. `contents` lies between its quotes.
pub fn unescape(body: &[u8], contents: Range<usize>) -> Result<Cow<'_, str>, ParseError> {
    let Range { start, end } = contents;
    let not_unicode = ParseError::NotUnicode { offset: start };
    if memchr(b'\\', &body[start..end]).is_none() {
        return str::from_utf8(&body[start..end]).map(Cow::Borrowed).map_err(|_| not_unicode);
    }
    // Reserved here because jiter would abort if it could not grow its tape.
    let mut tape = Vec::new();
    tape.try_reserve_exact(end - start).map_err(crate::Error::from)?;
    let mut jiter = Jiter::with_tape(&body[start - 1..=end], tape);
    jiter.next_str().map_err(|error| ParseError::from_jiter(&error, start - 1))?;
    // The tape now holds the unescaped string. Taking it spares a copy.
    String::from_utf8(jiter.into_tape()).map(Cow::Owned).map_err(|_| not_unicode)
}

/// Copies the body, and replaces each surrogate, escaped or raw, by an ordinary character of the same length.
///
/// Python accepts a surrogate without its pair, and jiter does not. The copy parses wherever Python would parse the
/// body, and to the same ranges.
pub fn mask_surrogates(body: &[u8]) -> Result<Vec<u8>> {
    let mut masked = Vec::new();
    try_extend(&mut masked, body)?;
    let mut escaped_until = 0;
    for offset in memchr2_iter(b'\\', 0xed, body) {
        match body[offset..] {
            _ if offset < escaped_until => {}
            [0xed, ..] => masked[offset] = 0xec,
            [_, b'u', b'd' | b'D', ..] => masked[offset + 2] = b'c',
            _ => escaped_until = offset + 2,
        }
    }
    Ok(masked)
}
