//! Parses a JSON body with jiter into a flat list of values. Routing text is stepped over, and token ids and
//! logprobs go straight into arrays.

mod compact;
mod cursor;
mod error;
mod guess;
pub(crate) mod lanes;
mod logprobs;
mod places;
mod strings;
mod walk;

use std::ops::Range;

pub use error::ParseError;
pub(crate) use error::too_deep;
pub use guess::BodyText;
pub use logprobs::{Logprobs, UNNAMED};
pub use places::Place;
pub(crate) use strings::find_special;
pub use strings::unescape;
pub use walk::parse;

use crate::{Result, Source, Storage};

/// The same limit as jiter's own.
pub const MAX_DEPTH: usize = 200;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    /// Every value, as any JSON parser gives it.
    Everything,
    /// Only the keys that [`Place`] knows. Token ids, logprobs and nested lists of routing become arrays.
    Reply,
    /// The same, but the end of long routing text is guessed: see [`BodyText`].
    ReplyByGuess,
}

/// One JSON value. Ranges are offsets into the body, and a string's range leaves out its quotes.
pub enum Node {
    Null,
    Bool(bool),
    Int(i64),
    /// The digits of an integer that is too long for `Int`.
    BigInt(Range<usize>),
    Float(f64),
    Str(Range<usize>),
    /// This many values follow.
    List(usize),
    /// This many pairs of a `Str` and a value follow.
    Object(usize),
    /// Routing text without escapes.
    Text(Range<usize>),
    /// Routing text whose end was guessed, and has yet to be confirmed.
    GuessedText(Range<usize>),
    EscapedText(Range<usize>),
    TokenIds(Vec<i32>),
    Logprobs(Box<Logprobs>),
    /// Routing that was sent as nested lists.
    NestedLists(Box<Source>),
}

/// A parsed body. It needs no interpreter, so the parse can run while other Python threads do.
#[derive(Default)]
pub struct Parsed {
    /// In the order of the body.
    pub nodes: Vec<Node>,
    /// Where each routing string or list is in the body, including its quotes or brackets.
    pub routing: Vec<Range<usize>>,
}

/// The ranges of a body before, between and after its routing.
fn outside_routing<'a>(body: &'a [u8], routing: &'a [Range<usize>]) -> impl Iterator<Item = Range<usize>> + 'a {
    let starts = [0].into_iter().chain(routing.iter().map(|range| range.end));
    let ends = routing.iter().map(|range| range.start).chain([body.len()]);
    starts.zip(ends).map(|(start, end)| start..end)
}

/// A copy of a body with `null` in place of its [`Parsed::routing`].
pub fn without_routing(body: &[u8], routing: &[Range<usize>]) -> Result<Storage> {
    const NULL: &[u8] = b"null";
    let size = outside_routing(body, routing).map(|part| part.len()).sum::<usize>() + routing.len() * NULL.len();
    let mut copy = Storage::new(size)?;
    let mut out = copy.bytes_mut();
    for part in outside_routing(body, routing).flat_map(|part| [NULL, &body[part]]).skip(1) {
        out.split_off_mut(..part.len()).expect("the parts add up to the size").copy_from_slice(part);
    }
    Ok(copy)
}
