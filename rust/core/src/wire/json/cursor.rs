//! A place in a body, and the ways to step over a whole value. jiter keeps no state but its offset, so a
//! fresh one can take over anywhere.

use jiter::{Jiter, JiterResult, NumberInt, Peek};
use memchr::memchr;

use super::{Fault, Place};
use crate::Source;
use crate::arch::count_commas;
use crate::model::fallible::try_push;
use crate::wire::ListRows;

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

    pub fn seek(&mut self, offset: usize) {
        *self = Self::at(self.body, offset);
    }

    pub fn step<'s, T>(&'s mut self, step: impl FnOnce(&'s mut Jiter<'a>) -> JiterResult<T>) -> Result<T, Fault> {
        let base = self.base;
        step(&mut self.jiter).map_err(|error| Fault::from_jiter(&error, base))
    }

    /// Whether the list that begins here has a list as its first item.
    pub fn is_at_nested_list(&self) -> bool {
        self.body[self.offset() + 1..].trim_ascii_start().starts_with(b"[")
    }

    /// Steps over logprobs and gives true, or stays before them if they may hold routing.
    pub fn skip_logprobs(&mut self, peek: Peek) -> Result<bool, Fault> {
        let start = self.offset();
        self.step(|jiter| jiter.known_skip(peek))?;
        let is_needed = Place::may_hold_routing(&self.body[start..self.offset()]);
        if is_needed {
            self.seek(start);
        }
        Ok(!is_needed)
    }

    pub fn count_items(&mut self) -> Result<usize, Fault> {
        if let Some((count, length)) = count_plain_integers(&self.body[self.offset()..]) {
            self.seek(self.offset() + length);
            return Ok(count);
        }
        let (mut count, mut next) = (0, self.step(Jiter::known_array)?);
        while let Some(peek) = next {
            self.step(|jiter| jiter.known_skip(peek))?;
            count += 1;
            next = self.step(Jiter::array_step)?;
        }
        Ok(count)
    }

    /// Reads a flat list of int32. Anything else is left for the general walk.
    pub fn token_ids(&mut self) -> Option<Vec<i32>> {
        let mut ids = Vec::new();
        each_item(&mut self.jiter, Peek::Array, |jiter, peek| {
            let NumberInt::Int(id) = jiter.known_int(peek).ok()?;
            try_push(&mut ids, id.try_into().ok()?).ok()
        })?;
        Some(ids)
    }

    /// Reads well-formed nested lists of ids. Anything else is left for the general walk.
    pub fn nested_ids(&mut self) -> Option<Source> {
        let mut rows = ListRows::default();
        each_item(&mut self.jiter, Peek::Array, |jiter, peek| {
            each_item(jiter, peek, |jiter, peek| {
                each_item(jiter, peek, |jiter, peek| {
                    let NumberInt::Int(id) = jiter.known_int(peek).ok()?;
                    rows.push(id).ok()
                })?;
                rows.end_layer().ok()
            })?;
            rows.end_row().ok()
        })?;
        rows.finish("", None).ok()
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

/// For a list such as `[7,80,9]`, with no spaces or signs: its items and its length in bytes.
fn count_plain_integers(json: &[u8]) -> Option<(usize, usize)> {
    let end = memchr(b']', json)?;
    let items = &json[1..end];
    let begins_well = matches!(items, [b'1'..=b'9', ..] | [b'0', b',', ..]);
    if !begins_well || !items.last()?.is_ascii_digit() {
        return None;
    }
    Some((count_commas(&json[1..=end])? + 1, end + 1))
}
