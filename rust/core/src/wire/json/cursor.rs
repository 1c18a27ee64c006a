//! A position in a body, with methods that read or skip one whole value.
//!
//! jiter's only state is its offset. So after the fast path has read a value, a new `Jiter` carries on behind it.

use std::borrow::Cow;
use std::ops::Range;

use jiter::{Jiter, JiterResult, NumberInt, Peek};
use memchr::{memchr, memchr_iter};

use super::compact::{COMPACT_DEPTH, CompactJson};
use super::{MAX_DEPTH, ParseError, too_deep, unescape};
use crate::Source;
use crate::model::fallible::{filled_vec, try_push};
use crate::wire::NestedLists;

/// In every method, `depth` is the number of lists and objects that are open at the cursor.
pub struct Cursor<'a> {
    pub body: &'a [u8],
    /// Where in the body jiter's slice begins.
    base: usize,
    pub jiter: Jiter<'a>,
}

impl<'a> Cursor<'a> {
    pub fn at(body: &'a [u8], base: usize) -> Self {
        Self { body, base, jiter: Jiter::new(&body[base..]).with_allow_inf_nan() }
    }

    pub fn offset(&self) -> usize {
        self.base + self.jiter.current_index()
    }

    pub fn rest(&self) -> &'a [u8] {
        &self.body[self.offset()..]
    }

    pub fn seek(&mut self, offset: usize) {
        *self = Self::at(self.body, offset);
    }

    /// Moves to the start of `rest`, which must be a suffix of the body.
    pub fn seek_to(&mut self, rest: &[u8]) {
        self.seek(self.body.len() - rest.len());
    }

    pub fn step<'s, T>(&'s mut self, step: impl FnOnce(&'s mut Jiter<'a>) -> JiterResult<T>) -> Result<T, ParseError> {
        let base = self.base;
        step(&mut self.jiter).map_err(|error| ParseError::from_jiter(&error, base))
    }

    /// Returns the kind of the list's first item.
    pub fn open_list(&mut self, depth: usize) -> Result<Option<Peek>, ParseError> {
        check_depth(depth)?;
        self.step(Jiter::known_array)
    }

    /// Returns the object's first key.
    pub fn open_object(&mut self, depth: usize) -> Result<Option<Range<usize>>, ParseError> {
        check_depth(depth)?;
        let body = self.body;
        Ok(self.step(Jiter::next_object_bytes)?.map(|key| range_in(body, key)))
    }

    pub fn next_key(&mut self) -> Result<Option<Range<usize>>, ParseError> {
        let body = self.body;
        Ok(self.step(Jiter::next_key_bytes)?.map(|key| range_in(body, key)))
    }

    /// Steps over a string, and returns the range between its quotes.
    pub fn string(&mut self) -> Result<Range<usize>, ParseError> {
        let body = self.body;
        Ok(range_in(body, self.step(Jiter::known_bytes)?))
    }

    /// A short string without its escapes, to compare with a name.
    pub fn key(&self, contents: Range<usize>) -> Result<Cow<'a, [u8]>, ParseError> {
        let raw = &self.body[contents.clone()];
        if !raw.contains(&b'\\') {
            return Ok(raw.into());
        }
        Ok(unescape(self.body, contents)?.into_owned().into_bytes().into())
    }

    /// Steps over a value, which must still be valid JSON.
    pub fn skip(&mut self, peek: Peek, depth: usize) -> Result<(), ParseError> {
        let mut compact = CompactJson(self.rest());
        if depth + COMPACT_DEPTH <= MAX_DEPTH && compact.skip(COMPACT_DEPTH).is_some() {
            self.seek_to(compact.0);
            return Ok(());
        }
        self.skip_with_jiter(peek, depth)
    }

    /// jiter could skip a whole value itself, but would count its nesting from zero.
    fn skip_with_jiter(&mut self, peek: Peek, depth: usize) -> Result<(), ParseError> {
        match peek {
            Peek::Array => {
                let mut next = self.open_list(depth)?;
                while let Some(peek) = next {
                    self.skip_with_jiter(peek, depth + 1)?;
                    next = self.step(Jiter::array_step)?;
                }
            }
            Peek::Object => {
                let mut next = self.open_object(depth)?;
                while next.is_some() {
                    let peek = self.step(Jiter::peek)?;
                    self.skip_with_jiter(peek, depth + 1)?;
                    next = self.next_key()?;
                }
            }
            _ => self.step(|jiter| jiter.known_skip(peek))?,
        }
        Ok(())
    }

    /// Reads a flat list of ids from 0 to 2^31 - 1. For any other value, returns `None` and does not move.
    pub fn token_ids(&mut self) -> Option<Vec<i32>> {
        self.compact_token_ids().or_else(|| {
            let mut ids = Vec::new();
            self.each_item_or_rewind(|jiter, peek| {
                let NumberInt::Int(id) = jiter.known_int(peek).ok()?;
                try_push(&mut ids, i32::try_from(id).ok().filter(|id| *id >= 0)?).ok()
            })?;
            Some(ids)
        })
    }

    fn compact_token_ids(&mut self) -> Option<Vec<i32>> {
        let mut compact = CompactJson(&self.rest()[1..]);
        compact.0.first().filter(|byte| byte.is_ascii_digit())?;
        let commas = memchr_iter(b',', &compact.0[..memchr(b']', compact.0)?]).count();
        let mut ids = filled_vec(0, commas + 1).ok()?;
        compact.token_ids(&mut ids)?;
        self.seek_to(compact.0);
        Some(ids)
    }

    /// Reads well-formed nested lists of expert ids. For any other value, returns `None` and does not move.
    pub fn nested_ids(&mut self) -> Option<Source> {
        let (start, mut rows) = (self.offset(), NestedLists::default());
        self.each_item_or_rewind(|jiter, peek| {
            each_item(jiter, peek, |jiter, peek| {
                each_item(jiter, peek, |jiter, peek| {
                    let NumberInt::Int(id) = jiter.known_int(peek).ok()?;
                    rows.push(id).ok()
                })?;
                rows.end_layer().ok()
            })?;
            rows.end_row().ok()
        })?;
        rows.finish("", None).inspect_err(|_| self.seek(start)).ok()
    }

    fn each_item_or_rewind(&mut self, visit: impl FnMut(&mut Jiter<'a>, Peek) -> Option<()>) -> Option<()> {
        let start = self.offset();
        each_item(&mut self.jiter, Peek::Array, visit).or_else(|| {
            self.seek(start);
            None
        })
    }
}

fn each_item<'a>(
    jiter: &mut Jiter<'a>,
    peek: Peek,
    mut visit: impl FnMut(&mut Jiter<'a>, Peek) -> Option<()>,
) -> Option<()> {
    let mut next = (peek == Peek::Array).then(|| jiter.known_array().ok())??;
    while let Some(peek) = next {
        visit(jiter, peek)?;
        next = jiter.array_step().ok()?;
    }
    Some(())
}

fn check_depth(depth: usize) -> Result<(), ParseError> {
    if depth < MAX_DEPTH { Ok(()) } else { Err(too_deep().into()) }
}

fn range_in(body: &[u8], part: &[u8]) -> Range<usize> {
    let start = part.as_ptr().addr() - body.as_ptr().addr();
    start..start + part.len()
}
