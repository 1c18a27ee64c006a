//! The walk itself.

use jiter::{Jiter, NumberAny, NumberInt, Peek};

use super::cursor::Cursor;
use super::guess::guess_end;
use super::strings::{far_stop, near_stop, unescape};
use super::{Builder, Detail, Fault, Leaf, MAX_DEPTH, Place, too_deep};
use crate::LARGE_WORK;
use crate::wire::stated::Stated;

/// A shorter list of token ids is as cheap to build in full.
const LONG_LIST: usize = 32;

pub fn parse<B: Builder>(
    body: &[u8],
    builder: &mut B,
    detail: Detail,
    threads: Option<usize>,
) -> Result<B::Value, B::Error> {
    let mut walk = Walk { cursor: Cursor::at(body, 0), builder, detail, threads, object_start: 0 };
    let peek = walk.cursor.step(Jiter::peek)?;
    let value = walk.value(peek, Place::Holder, 0)?;
    walk.cursor.step(Jiter::finish)?;
    Ok(value)
}

struct Walk<'a, B> {
    cursor: Cursor<'a>,
    builder: &'a mut B,
    detail: Detail,
    threads: Option<usize>,
    /// The offset of the innermost open object.
    object_start: usize,
}

impl<'a, B: Builder> Walk<'a, B> {
    fn value(&mut self, peek: Peek, place: Place, depth: usize) -> Result<B::Value, B::Error> {
        if self.detail != Detail::Everything
            && let Some(leaf) = self.shortcut(peek, place)?
        {
            return self.builder.leaf(leaf);
        }
        let leaf = match peek {
            Peek::Array | Peek::Object if depth == MAX_DEPTH => return Err(Fault::from(too_deep()).into()),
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
            (Place::TokenIds, Peek::Array) if self.detail == Detail::RoutingAndTokens => {
                let start = self.cursor.offset();
                let ids = self.cursor.token_ids().filter(|ids| ids.len() >= LONG_LIST);
                if ids.is_none() {
                    self.cursor.seek(start);
                }
                ids.map(Leaf::TokenIds)
            }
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
                    // If they are not even JSON, that is found here, before a value is made for each id.
                    self.cursor.seek(start);
                    self.long(|cursor| cursor.step(|jiter| jiter.known_skip(peek)))?;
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
            let stated = || match place {
                Place::Data => Stated::by_object(&body[self.object_start..start]),
                _ => Stated::by_text(rest),
            };
            if self.detail == Detail::RoutingByGuess
                && let Some(length) = guess_end(rest, stated)
            {
                self.cursor.seek(start + length + 1);
                return self.builder.leaf(Leaf::GuessedText(start..start + length));
            }
            let stop = near_stop(rest).or_else(|| self.builder.unlocked(|| far_stop(rest, threads)));
            if let Some(length) = stop.filter(|&stop| rest[stop] == b'"') {
                self.cursor.seek(start + length + 1);
                return self.builder.leaf(Leaf::Text(start..start + length));
            }
            let text = self.long(|cursor| unescape(body, cursor.step(Jiter::known_bytes)?))?;
            return self.builder.leaf(Leaf::UnescapedText(&text));
        }
        self.builder.leaf(Leaf::Str(&unescape(body, self.cursor.step(Jiter::known_bytes)?)?))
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
        let (body, start) = (self.cursor.body, self.cursor.offset());
        let mut object = self.builder.new_object()?;
        let mut next = self.cursor.step(Jiter::next_object_bytes)?;
        while let Some(key) = next {
            let key = unescape(body, key)?;
            let peek = self.cursor.step(Jiter::peek)?;
            self.object_start = start;
            let value = self.value(peek, place.member(&key), depth)?;
            self.builder.insert(&mut object, &key, value)?;
            next = self.cursor.step(Jiter::next_key_bytes)?;
        }
        Ok(self.builder.end_object(object))
    }
}
