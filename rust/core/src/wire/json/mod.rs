//! Walks a JSON body with jiter, stepping over routing text instead of reading it.

mod places;
mod strings;
mod walk;

use std::ops::Range;

use jiter::{JiterError, JiterErrorType, JsonErrorType};
pub use places::Place;
pub use walk::parse;

use crate::{Error, Source, error};

/// The same limit as jiter's own.
pub const MAX_DEPTH: usize = 200;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    Everything,
    /// Counts token ids, skips logprobs and reads nested lists of routing straight to int16.
    RoutingOnly,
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
    /// Routing text that had escapes, without them.
    UnescapedText(&'a str),
    /// The length of a list of token ids.
    Count(usize),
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

#[derive(Debug)]
pub enum Fault {
    /// A string that a Rust `str` cannot hold, such as a lone surrogate. The body may still be JSON.
    NotUnicode,
    Refused(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl Fault {
    /// `base` is the offset in the body of the slice that jiter was given.
    fn from_jiter(error: &JiterError, base: usize) -> Self {
        use JsonErrorType as Json;
        let (kind, offset) = (&error.error_type, base + error.index);
        match kind {
            JiterErrorType::JsonError(
                Json::LoneLeadingSurrogateInHexEscape | Json::UnexpectedEndOfHexEscape | Json::InvalidUnicodeCodePoint,
            ) => Self::NotUnicode,
            JiterErrorType::JsonError(
                Json::EofWhileParsingList
                | Json::EofWhileParsingObject
                | Json::EofWhileParsingString
                | Json::EofWhileParsingValue,
            ) => error!(Format, "the body is cut off: its JSON ends early, after {offset} bytes").into(),
            JiterErrorType::JsonError(Json::RecursionLimitExceeded) => Self::too_deep(),
            _ => error!(Format, "the body is not valid JSON: {kind} at byte {offset}").into(),
        }
    }

    fn too_deep() -> Self {
        error!(Limit, "the body nests deeper than the limit of {MAX_DEPTH} levels").into()
    }
}
