//! Walks a body from start to end, and lists its values as nodes.

use std::ops::Range;

use jiter::{Jiter, NumberAny, NumberInt, Peek};

use super::cursor::Cursor;
use super::guess::guess_end;
use super::strings::{find_special, mask_surrogates};
use super::{Detail, Logprobs, MAX_DEPTH, Node, ParseError, Parsed, Place, outside_routing};
use crate::error;
use crate::model::fallible::try_push;
use crate::wire::declared::DeclaredShape;

/// The members that say what a payload's text holds.
const PAYLOAD_KEYS: [&[u8]; 6] = [b"data", b"shape", b"dtype", b"encoding", b"start", b"padding"];

/// Accepts what Python's `json.loads` accepts. The inside of routing text is only checked when it is decoded.
pub fn parse(body: &[u8], detail: Detail, threads: Option<usize>) -> Result<Parsed, ParseError> {
    match walk(body, detail, threads) {
        Err(ParseError::NotUnicode { .. }) => walk(&mask_surrogates(body)?, detail, threads),
        outcome => outcome,
    }
}

fn walk(body: &[u8], detail: Detail, threads: Option<usize>) -> Result<Parsed, ParseError> {
    let mut walk = Walk { cursor: Cursor::at(body, 0), parsed: Parsed::default(), detail, threads, object_start: 0 };
    walk.parsed.nodes.reserve(64);
    let peek = walk.cursor.step(Jiter::peek)?;
    walk.value(peek, Place::Container, 0)?;
    walk.cursor.step(Jiter::finish)?;
    for part in outside_routing(body, &walk.parsed.routing) {
        if let Err(error) = simdutf8::compat::from_utf8(&body[part.clone()]) {
            return Err(ParseError::NotUnicode { offset: part.start + error.valid_up_to() });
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
    fn push(&mut self, node: Node) -> Result<(), ParseError> {
        Ok(try_push(&mut self.parsed.nodes, node)?)
    }

    fn value(&mut self, peek: Peek, place: Place, depth: usize) -> Result<(), ParseError> {
        if self.detail != Detail::Everything
            && let Some(node) = self.as_single_node(peek, place, depth)?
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

    /// Reads a long list or the generated text as one node. `None` if the value has to be walked item by item.
    fn as_single_node(&mut self, peek: Peek, place: Place, depth: usize) -> Result<Option<Node>, ParseError> {
        let start = self.cursor.offset();
        Ok(match (place, peek) {
            (Place::TokenIds, Peek::Array) if depth < MAX_DEPTH => self.cursor.token_ids().map(Node::TokenIds),
            (Place::Logprobs, Peek::Array) => Some(Node::Logprobs(Logprobs::read(&mut self.cursor, depth)?.into())),
            (Place::GeneratedText, Peek::String) => {
                self.cursor.skip(peek, depth)?;
                Some(Node::Bool(self.cursor.offset() - start > 2))
            }
            (Place::Payload, Peek::Array) if depth + 3 <= MAX_DEPTH => {
                let rows = self.cursor.nested_ids();
                if rows.is_some() {
                    try_push(&mut self.parsed.routing, start..self.cursor.offset())?;
                } else {
                    // Raise any syntax error now, before the walk has allocated a node for each id.
                    self.cursor.skip(peek, depth)?;
                    self.cursor.seek(start);
                }
                rows.map(|rows| Node::NestedLists(rows.into()))
            }
            _ => None,
        })
    }

    fn number(&mut self, peek: Peek) -> Result<Node, ParseError> {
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

    fn routing_text(&mut self, place: Place) -> Result<Node, ParseError> {
        let (body, quote) = (self.cursor.body, self.cursor.offset());
        let (start, rest) = (quote + 1, &body[quote + 1..]);
        let declared = || match place {
            Place::Data => DeclaredShape::from_object(&body[self.object_start..start]),
            _ => DeclaredShape::from_text(rest),
        };
        let guess = (self.detail == Detail::ReplyByGuess).then(|| guess_end(rest, declared)).flatten();
        let node = match guess.or_else(|| find_special(rest, self.threads).filter(|&stop| rest[stop] == b'"')) {
            Some(length) => {
                self.cursor.seek(start + length + 1);
                (if guess.is_some() { Node::GuessedText } else { Node::Text })(start..start + length)
            }
            None => Node::EscapedText(self.cursor.string()?),
        };
        try_push(&mut self.parsed.routing, quote..self.cursor.offset())?;
        Ok(node)
    }

    fn list(&mut self, place: Place, depth: usize) -> Result<(), ParseError> {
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

    fn object(&mut self, place: Place, depth: usize) -> Result<(), ParseError> {
        let (slot, start, mut members) = (self.parsed.nodes.len(), self.cursor.offset(), 0);
        self.push(Node::Null)?;
        let mut seen = [false; PAYLOAD_KEYS.len()];
        let mut next = self.cursor.open_object(depth)?;
        while let Some(key) = next {
            let (member, peek) = (self.place_of(place, key.clone(), &mut seen)?, self.cursor.step(Jiter::peek)?);
            if member == Place::Skipped && self.detail != Detail::Everything {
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

    /// The place of a member. A payload may not repeat a key: when a body comes in pieces, `data` is decoded by the
    /// `shape` and `dtype` before it, which a later duplicate could contradict.
    fn place_of(&self, object: Place, key: Range<usize>, seen: &mut [bool]) -> Result<Place, ParseError> {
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
