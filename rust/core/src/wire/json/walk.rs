//! The walk over a body's values.

use std::ops::Range;

use jiter::{Jiter, NumberAny, NumberInt, Peek};

use super::cursor::Cursor;
use super::guess::guess_end;
use super::strings::{mask_surrogates, stop};
use super::{Detail, Fault, Logprobs, MAX_DEPTH, Node, Parsed, Place, around};
use crate::error;
use crate::model::fallible::try_push;
use crate::wire::declared::DeclaredShape;

/// The members that say what a payload's text holds.
const PAYLOAD_KEYS: [&[u8]; 6] = [b"data", b"shape", b"dtype", b"encoding", b"start", b"padding"];

/// Accepts what Python's `json.loads` accepts. What lies inside routing text is left for decoding to judge.
pub fn parse(body: &[u8], detail: Detail, threads: Option<usize>) -> Result<Parsed, Fault> {
    match walk(body, detail, threads) {
        Err(Fault::NotUnicode { .. }) => walk(&mask_surrogates(body)?, detail, threads),
        outcome => outcome,
    }
}

fn walk(body: &[u8], detail: Detail, threads: Option<usize>) -> Result<Parsed, Fault> {
    let mut walk = Walk { cursor: Cursor::at(body, 0), parsed: Parsed::default(), detail, threads, object_start: 0 };
    walk.parsed.nodes.reserve(64);
    let peek = walk.cursor.step(Jiter::peek)?;
    walk.value(peek, Place::Holder, 0)?;
    walk.cursor.step(Jiter::finish)?;
    for part in around(body, &walk.parsed.routing) {
        if let Err(error) = simdutf8::compat::from_utf8(&body[part.clone()]) {
            return Err(Fault::NotUnicode { offset: part.start + error.valid_up_to() });
        }
    }
    Ok(walk.parsed)
}

struct Walk<'a> {
    cursor: Cursor<'a>,
    parsed: Parsed,
    detail: Detail,
    threads: Option<usize>,
    /// The offset of the innermost open object.
    object_start: usize,
}

impl Walk<'_> {
    fn push(&mut self, node: Node) -> Result<(), Fault> {
        Ok(try_push(&mut self.parsed.nodes, node)?)
    }

    fn value(&mut self, peek: Peek, place: Place, depth: usize) -> Result<(), Fault> {
        if self.detail != Detail::Everything
            && let Some(node) = self.condensed(peek, place, depth)?
        {
            return self.push(node);
        }
        let node = match peek {
            Peek::Array => return self.list(place, depth),
            Peek::Object => return self.object(place, depth),
            Peek::String if place.holds_text() => self.routing_text(place)?,
            Peek::String => Node::Str(self.cursor.string()?),
            Peek::Null => self.cursor.step(Jiter::known_null).map(|()| Node::Null)?,
            Peek::True | Peek::False => Node::Bool(self.cursor.step(|jiter| jiter.known_bool(peek))?),
            _ => self.number(peek)?,
        };
        self.push(node)
    }

    /// One node for a value that would otherwise take one for each id or logprob, or a long string.
    fn condensed(&mut self, peek: Peek, place: Place, depth: usize) -> Result<Option<Node>, Fault> {
        let start = self.cursor.offset();
        Ok(match (place, peek) {
            (Place::TokenIds, Peek::Array) if depth < MAX_DEPTH => self.cursor.token_ids().map(Node::TokenIds),
            (Place::Logprobs, Peek::Array) => Some(Node::Logprobs(Logprobs::read(&mut self.cursor, depth)?.into())),
            (Place::Prose, Peek::String) => {
                self.cursor.skip(peek, depth)?;
                Some(Node::Bool(self.cursor.offset() - start > 2))
            }
            (Place::Payload, Peek::Array) if depth + 3 <= MAX_DEPTH => {
                let rows = self.cursor.nested_ids();
                if rows.is_some() {
                    try_push(&mut self.parsed.routing, start..self.cursor.offset())?;
                } else {
                    // If they are not even JSON, that is found here, before a node is made for each id.
                    self.cursor.skip(peek, depth)?;
                    self.cursor.seek(start);
                }
                rows.map(|rows| Node::Rows(rows.into()))
            }
            _ => None,
        })
    }

    fn number(&mut self, peek: Peek) -> Result<Node, Fault> {
        let start = self.cursor.offset();
        match self.cursor.jiter.known_number(peek) {
            Ok(NumberAny::Int(NumberInt::Int(int))) => Ok(Node::Int(int)),
            Ok(NumberAny::Float(float)) => Ok(Node::Float(float)),
            Err(_) => {
                self.cursor.seek(start);
                let length = self.cursor.step(|jiter| jiter.known_number_bytes(peek))?.len();
                Ok(Node::BigInt(start..start + length))
            }
        }
    }

    fn routing_text(&mut self, place: Place) -> Result<Node, Fault> {
        let (body, quote) = (self.cursor.body, self.cursor.offset());
        let (start, rest) = (quote + 1, &body[quote + 1..]);
        let declared = || match place {
            Place::Data => DeclaredShape::by_object(&body[self.object_start..start]),
            _ => DeclaredShape::by_text(rest),
        };
        let guess = (self.detail == Detail::ReplyByGuess).then(|| guess_end(rest, declared)).flatten();
        let node = match guess.or_else(|| stop(rest, self.threads).filter(|&stop| rest[stop] == b'"')) {
            Some(length) => {
                self.cursor.seek(start + length + 1);
                (if guess.is_some() { Node::GuessedText } else { Node::Text })(start..start + length)
            }
            None => Node::EscapedText(self.cursor.string()?),
        };
        try_push(&mut self.parsed.routing, quote..self.cursor.offset())?;
        Ok(node)
    }

    fn list(&mut self, place: Place, depth: usize) -> Result<(), Fault> {
        let (slot, mut items) = (self.parsed.nodes.len(), 0);
        self.push(Node::Null)?;
        let mut next = self.cursor.open_list(depth)?;
        while let Some(peek) = next {
            self.value(peek, place.item(), depth + 1)?;
            (next, items) = (self.cursor.step(Jiter::array_step)?, items + 1);
        }
        self.parsed.nodes[slot] = Node::List(items);
        Ok(())
    }

    fn object(&mut self, place: Place, depth: usize) -> Result<(), Fault> {
        let (slot, start, mut members) = (self.parsed.nodes.len(), self.cursor.offset(), 0);
        self.push(Node::Null)?;
        let mut seen = [false; PAYLOAD_KEYS.len()];
        let mut next = self.cursor.open_object(depth)?;
        while let Some(key) = next {
            let (member, peek) = (self.place_of(place, key.clone(), &mut seen)?, self.cursor.step(Jiter::peek)?);
            if member == Place::Unread && self.detail != Detail::Everything {
                self.cursor.skip(peek, depth + 1)?;
            } else {
                self.push(Node::Str(key))?;
                (self.object_start, members) = (start, members + 1);
                self.value(peek, member, depth + 1)?;
            }
            next = self.cursor.next_key()?;
        }
        self.parsed.nodes[slot] = Node::Object(members);
        Ok(())
    }

    /// A payload must state each thing once: text that arrives in pieces is decoded by what came before it.
    fn place_of(&self, object: Place, key: Range<usize>, seen: &mut [bool]) -> Result<Place, Fault> {
        let key = self.cursor.key(key)?;
        if object == Place::Payload
            && self.detail != Detail::Everything
            && let Some(index) = PAYLOAD_KEYS.iter().position(|name| **name == *key)
            && std::mem::replace(&mut seen[index], true)
        {
            return Err(error!(Format, "a routing payload states its {} twice", key.escape_ascii()).into());
        }
        Ok(object.member(&key))
    }
}
