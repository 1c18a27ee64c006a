//! Why a body could not be parsed.

use jiter::{JiterError, JiterErrorType, JsonErrorType};

use super::MAX_DEPTH;
use crate::Error;

#[derive(Debug)]
pub enum ParseError {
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
    /// The JSON may be valid, but it breaks a limit or a rule of ours.
    Refused(Error),
}

impl From<Error> for ParseError {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl ParseError {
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

    /// `original` maps an offset in the parsed text to the body as it was sent, from which routing may have been cut.
    pub fn into_error(self, original: impl Fn(usize) -> usize) -> Error {
        match self {
            Self::NotUnicode { offset } => {
                crate::error!(Format, "the body is not valid JSON: it is not UTF-8 at byte {}", original(offset))
            }
            Self::CutOff { offset } => {
                crate::error!(Format, "the body is cut off: its JSON ends early, after {} bytes", original(offset))
            }
            Self::NotJson { offset, reason } => {
                crate::error!(Format, "the body is not valid JSON: {reason} at byte {}", original(offset))
            }
            Self::Refused(error) => error,
        }
    }
}

pub fn too_deep() -> Error {
    crate::error!(Limit { expected: MAX_DEPTH }, "the body nests deeper than the limit of {MAX_DEPTH} levels")
}
