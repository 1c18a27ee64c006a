//! The walk itself. jiter keeps no state but its offset, so a fresh one can take over anywhere.

use jiter::{Jiter, JiterResult, NumberAny, NumberInt, Peek};

use super::strings::{far_stop, near_stop, unescape};
use super::{Builder, Detail, Fault, Leaf, MAX_DEPTH, Place};
use crate::wire::ListRows;
use crate::{LARGE_WORK, Source};

pub fn parse<B: Builder>(
    body: &[u8],
    builder: &mut B,
    detail: Detail,
    threads: Option<usize>,
) -> Result<B::Value, B::Error> {
    let mut walk = Walk { cursor: Cursor::at(body, 0), builder, detail, threads };
    let peek = walk.cursor.step(Jiter::peek)?;
    let value = walk.value(peek, Place::Holder, 0)?;
    walk.cursor.step(Jiter::finish)?;
    Ok(value)
}

struct Cursor<'a> {
    body: &'a [u8],
    /// Where in the body jiter's slice begins.
    base: usize,
    jiter: Jiter<'a>,
}

impl<'a> Cursor<'a> {
    fn at(body: &'a [u8], base: usize) -> Self {
        Self { body, base, jiter: Jiter::new(&body[base..]).with_allow_inf_nan() }
    }

    fn offset(&self) -> usize {
        self.base + self.jiter.current_index()
    }

    fn seek(&mut self, offset: usize) {
        *self = Self::at(self.body, offset);
    }

    fn step<'s, T>(&'s mut self, step: impl FnOnce(&'s mut Jiter<'a>) -> JiterResult<T>) -> Result<T, Fault> {
        let base = self.base;
        step(&mut self.jiter).map_err(|error| Fault::from_jiter(&error, base))
    }

    /// Whether the list that begins here has a list as its first item.
    fn is_at_nested_list(&self) -> bool {
        self.body[self.offset() + 1..].trim_ascii_start().starts_with(b"[")
    }

    /// Steps over logprobs and gives true, or stays before them if they may hold routing.
    fn skip_logprobs(&mut self, peek: Peek) -> Result<bool, Fault> {
        let start = self.offset();
        self.step(|jiter| jiter.known_skip(peek))?;
        let is_needed = Place::may_hold_routing(&self.body[start..self.offset()]);
        if is_needed {
            self.seek(start);
        }
        Ok(!is_needed)
    }

    fn count_items(&mut self) -> Result<usize, Fault> {
        let (mut count, mut next) = (0, self.step(Jiter::known_array)?);
        while let Some(peek) = next {
            self.step(|jiter| jiter.known_skip(peek))?;
            count += 1;
            next = self.step(Jiter::array_step)?;
        }
        Ok(count)
    }

    /// Reads well-formed nested lists of ids. Anything else is left for the general walk.
    fn nested_ids(&mut self) -> Option<Source> {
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

struct Walk<'a, B> {
    cursor: Cursor<'a>,
    builder: &'a mut B,
    detail: Detail,
    threads: Option<usize>,
}

impl<'a, B: Builder> Walk<'a, B> {
    fn value(&mut self, peek: Peek, place: Place, depth: usize) -> Result<B::Value, B::Error> {
        if self.detail == Detail::RoutingOnly
            && let Some(leaf) = self.shortcut(peek, place)?
        {
            return self.builder.leaf(leaf);
        }
        let leaf = match peek {
            Peek::Array | Peek::Object if depth == MAX_DEPTH => return Err(Fault::too_deep().into()),
            Peek::Array => return self.list(place, depth + 1),
            Peek::Object => return self.object(place, depth + 1),
            Peek::String => return self.string(place),
            Peek::Null => self.cursor.step(Jiter::known_null).map(|()| Leaf::Null)?,
            Peek::True | Peek::False => Leaf::Bool(self.cursor.step(|jiter| jiter.known_bool(peek))?),
            _ => self.number(peek)?,
        };
        self.builder.leaf(leaf)
    }

    fn shortcut(&mut self, peek: Peek, place: Place) -> Result<Option<Leaf<'a>>, Fault> {
        Ok(match (place, peek) {
            (Place::TokenIds, Peek::Array) if !self.cursor.is_at_nested_list() => {
                Some(Leaf::Count(self.cursor.count_items()?))
            }
            (Place::Logprobs, Peek::Array | Peek::Object) => {
                self.long(|cursor| cursor.skip_logprobs(peek))?.then_some(Leaf::Null)
            }
            (Place::Payload, Peek::Array) => {
                let start = self.cursor.offset();
                let rows = self.long(Cursor::nested_ids);
                if rows.is_none() {
                    self.cursor.seek(start);
                }
                rows.map(Leaf::Rows)
            }
            _ => None,
        })
    }

    /// Runs work that may go on to the end of the body.
    fn long<T: Send>(&mut self, work: impl FnOnce(&mut Cursor<'a>) -> T + Send) -> T {
        let cursor = &mut self.cursor;
        if cursor.body.len() - cursor.offset() < LARGE_WORK {
            work(cursor)
        } else {
            self.builder.unlocked(|| work(cursor))
        }
    }

    fn number(&mut self, peek: Peek) -> Result<Leaf<'a>, Fault> {
        let (body, start) = (self.cursor.body, self.cursor.offset());
        match self.cursor.jiter.known_number(peek) {
            Ok(NumberAny::Int(NumberInt::Int(int))) => Ok(Leaf::Int(int)),
            Ok(NumberAny::Float(float)) => Ok(Leaf::Float(float)),
            Err(_) => {
                self.cursor.seek(start);
                let length = self.cursor.step(|jiter| jiter.known_number_bytes(peek))?.len();
                Ok(Leaf::BigInt(&body[start..start + length]))
            }
        }
    }

    fn string(&mut self, place: Place) -> Result<B::Value, B::Error> {
        let (body, start, threads) = (self.cursor.body, self.cursor.offset() + 1, self.threads);
        if place.holds_text() {
            let rest = &body[start..];
            let stop = near_stop(rest).or_else(|| self.builder.unlocked(|| far_stop(rest, threads)));
            if let Some(length) = stop.filter(|&stop| rest[stop] == b'"') {
                self.cursor.seek(start + length + 1);
                return self.builder.leaf(Leaf::Text(start..start + length));
            }
        }
        let text = unescape(body, self.cursor.step(Jiter::known_bytes)?)?;
        self.builder.leaf(if place.holds_text() { Leaf::UnescapedText(&text) } else { Leaf::Str(&text) })
    }

    fn list(&mut self, place: Place, depth: usize) -> Result<B::Value, B::Error> {
        let mut list = self.builder.new_list()?;
        let mut next = self.cursor.step(Jiter::known_array)?;
        while let Some(peek) = next {
            let item = self.value(peek, place.item(), depth)?;
            self.builder.push(&mut list, item)?;
            next = self.cursor.step(Jiter::array_step)?;
        }
        Ok(self.builder.end_list(list))
    }

    fn object(&mut self, place: Place, depth: usize) -> Result<B::Value, B::Error> {
        let body = self.cursor.body;
        let mut object = self.builder.new_object()?;
        let mut next = self.cursor.step(Jiter::next_object_bytes)?;
        while let Some(key) = next {
            let key = unescape(body, key)?;
            let peek = self.cursor.step(Jiter::peek)?;
            let value = self.value(peek, place.member(&key), depth)?;
            self.builder.insert(&mut object, &key, value)?;
            next = self.cursor.step(Jiter::next_key_bytes)?;
        }
        Ok(self.builder.end_object(object))
    }
}
