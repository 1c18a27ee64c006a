//! The one error type. Messages never include a payload.

use std::collections::TryReserveError;
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// An argument that makes no sense, whatever the payload.
    Usage,
    Format,
    Alignment,
    Missing,
    Invalid,
    Limit,
    OutOfMemory,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Builds an [`Error`] from a kind and a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error { kind: $crate::ErrorKind::$kind, message: format!($($message)+) }
    };
}

/// Returns early with an [`error!`].
#[macro_export]
macro_rules! fail {
    ($($error:tt)+) => {
        return Err($crate::error!($($error)+).into())
    };
}

impl Error {
    /// Names the field that the error is about.
    pub fn in_field(self, field: &str) -> Self {
        Self { message: format!("{field}: {}", self.message), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<TryReserveError> for Error {
    fn from(_: TryReserveError) -> Self {
        error!(OutOfMemory, "out of memory")
    }
}

/// Quotes a name that came from the input, cut so that it cannot carry a payload into a message.
pub(crate) fn quoted(name: &[u8]) -> String {
    const LONGEST: usize = 16;
    let ellipsis = if name.len() > LONGEST { "..." } else { "" };
    format!("'{}{ellipsis}'", name[..name.len().min(LONGEST)].escape_ascii())
}
