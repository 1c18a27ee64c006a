//! The end of a long string, and the contents of any.

use std::borrow::Cow;

use jiter::Jiter;
use memchr::{memchr, memchr2};

use super::Fault;
use crate::LARGE_WORK;
use crate::runtime::threads::ranges;
use crate::runtime::threads::{Crew, TASK_BYTES};

/// The offset of the first quote or backslash, if it is too near to be worth another thread.
pub fn near_stop(text: &[u8]) -> Option<usize> {
    memchr2(b'"', b'\\', &text[..text.len().min(LARGE_WORK)])
}

/// The offset of the first quote or backslash.
pub fn stop(text: &[u8], threads: Option<usize>) -> Option<usize> {
    near_stop(text).or_else(|| far_stop(text, threads))
}

/// As [`stop`], once [`near_stop`] has found none.
pub fn far_stop(text: &[u8], threads: Option<usize>) -> Option<usize> {
    let rest = text.len().min(LARGE_WORK)..text.len();
    // A find counts as a failed task: the earliest wins, and later tasks are skipped.
    let search = |range: std::ops::Range<usize>| match memchr2(b'"', b'\\', &text[range.clone()]) {
        Some(offset) => Err(range.start + offset),
        None => Ok(()),
    };
    Crew::new(threads, rest.len()).in_order().run(ranges(rest, TASK_BYTES), search).err()
}

/// Unescapes a string that jiter has walked. `contents` lies in `body`, between its quotes.
pub fn unescape<'a>(body: &'a [u8], contents: &[u8]) -> Result<Cow<'a, str>, Fault> {
    let start = contents.as_ptr().addr() - body.as_ptr().addr();
    let end = start + contents.len();
    if memchr(b'\\', contents).is_none() {
        return str::from_utf8(&body[start..end]).map(Cow::Borrowed).map_err(|_| Fault::NotUnicode);
    }
    // Reserved here because jiter would abort if it could not grow its tape.
    let mut tape = Vec::new();
    tape.try_reserve_exact(contents.len()).map_err(crate::Error::from)?;
    let mut jiter = Jiter::with_tape(&body[start - 1..=end], tape);
    jiter.next_str().map_err(|error| Fault::from_jiter(&error, start - 1))?;
    // The tape now holds the unescaped string. Taking it spares a copy.
    String::from_utf8(jiter.into_tape()).map(Cow::Owned).map_err(|_| Fault::NotUnicode)
}
