//! Walks a JSON body with jiter, stepping over routing text instead of reading it.

mod cursor;
mod fault;
mod guess;
mod places;
mod strings;
mod walk;

use std::ops::Range;

pub use fault::Fault;
pub(crate) use fault::too_deep;
pub use guess::GuessedText;
pub use places::Place;
pub(crate) use strings::{stop, unescape};
pub use walk::parse;

use crate::Source;

/// The same limit as jiter's own.
pub const MAX_DEPTH: usize = 200;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    Everything,
    /// Counts token ids, skips logprobs and reads nested lists of routing straight to int16.
    RoutingOnly,
    /// The same, but the end of long routing text is guessed: see [`GuessedText`].
    RoutingByGuess,
    /// As `RoutingOnly`, but token ids are read.
    RoutingAndTokens,
}

pub enum Leaf<'a> {
    Null,
    Bool(bool),
    Int(i64),
    /// The digits of an integer that is too long for `Int`.
    BigInt(&'a [u8]),
    Float(f64),
    Str(&'a str),
    /// Routing text, as a range of the body.
    Text(Range<usize>),
    /// The same, if the guess of where it ends proves right.
    GuessedText(Range<usize>),
    /// Routing text that had escapes, without them.
    UnescapedText(&'a str),
    /// The length of a list of token ids.
    Count(usize),
    TokenIds(Vec<i32>),
    Rows(Source),
}

/// Makes the caller's values.
pub trait Builder {
    type Value;
    type List;
    type Object;
    type Error: From<Fault>;

    fn leaf(&mut self, leaf: Leaf<'_>) -> Result<Self::Value, Self::Error>;
    fn new_list(&mut self) -> Result<Self::List, Self::Error>;
    fn push(&mut self, list: &mut Self::List, item: Self::Value) -> Result<(), Self::Error>;
    fn end_list(&mut self, list: Self::List) -> Self::Value;
    fn new_object(&mut self) -> Result<Self::Object, Self::Error>;
    fn insert(&mut self, object: &mut Self::Object, key: &str, value: Self::Value) -> Result<(), Self::Error>;
    fn end_object(&mut self, object: Self::Object) -> Self::Value;

    /// Runs long work that makes no values, so that the caller can release a lock around it.
    fn unlocked<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        work()
    }
}
