//! Why a body could not be parsed.

use jiter::{JiterError, JiterErrorType, JsonErrorType};

use super::MAX_DEPTH;
use crate::{Error, error};

#[derive(Debug)]
pub enum Fault {
    /// A string that a Rust `str` cannot hold, such as a lone surrogate. The body may still be JSON.
    NotUnicode {
        offset: usize,
    },
    CutOff {
        offset: usize,
    },
    NotJson {
        offset: usize,
        reason: JiterErrorType,
    },
    Refused(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl Fault {
    /// `base` is the offset in the body of the slice that jiter was given.
    pub(super) fn from_jiter(error: &JiterError, base: usize) -> Self {
        use JsonErrorType as Json;
        let offset = base + error.index;
        match &error.error_type {
            JiterErrorType::JsonError(
                Json::LoneLeadingSurrogateInHexEscape | Json::UnexpectedEndOfHexEscape | Json::InvalidUnicodeCodePoint,
            ) => Self::NotUnicode { offset },
            JiterErrorType::JsonError(
                Json::EofWhileParsingList
                | Json::EofWhileParsingObject
                | Json::EofWhileParsingString
                | Json::EofWhileParsingValue,
            ) => Self::CutOff { offset },
            reason => Self::NotJson { offset, reason: reason.clone() },
        }
    }

    /// `original` gives the offset to name, for a body that has had parts cut out.
    pub fn into_error(self, original: impl Fn(usize) -> usize) -> Error {
        match self {
            Self::NotUnicode { offset } => {
                error!(Format, "the body is not valid JSON: it is not UTF-8 at byte {}", original(offset))
            }
            Self::CutOff { offset } => {
                error!(Format, "the body is cut off: its JSON ends early, after {} bytes", original(offset))
            }
            Self::NotJson { offset, reason } => {
                error!(Format, "the body is not valid JSON: {reason} at byte {}", original(offset))
            }
            Self::Refused(error) => error,
        }
    }
}

pub fn too_deep() -> Error {
    error!(Limit { expected: MAX_DEPTH }, "the body nests deeper than the limit of {MAX_DEPTH} levels")
}
