//! The one error type. It holds facts and a code for a remedy, which Python and the command turn into advice.
//! Messages never include a payload.

use std::borrow::Cow;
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
    pub message: Cow<'static, str>,
    facts: Option<Box<Facts>>,
}

/// What a program may want to know about an error, where it applies.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Facts {
    pub field: Option<String>,
    pub expected: Option<Fact>,
    pub got: Option<Fact>,
    /// The position of a token.
    pub position: Option<usize>,
    /// A code for what may help, from the table in the Python package's `errors.py`.
    pub remedy: Option<&'static str>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fact {
    Number(i128),
    Name(String),
    /// Layers and top_k.
    Pair(usize, usize),
}

macro_rules! number_facts {
    ($($int:ty),+) => {
        $(impl From<$int> for Fact {
            fn from(number: $int) -> Self {
                Self::Number(number as i128)
            }
        })+
    };
}
number_facts!(i16, i32, i64, i128, u64, usize);

impl From<&str> for Fact {
    fn from(name: &str) -> Self {
        Self::Name(name.to_owned())
    }
}

impl From<(usize, usize)> for Fact {
    fn from((layers, top_k): (usize, usize)) -> Self {
        Self::Pair(layers, top_k)
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Builds an [`Error`] from a kind, any of its [`Facts`], and a format string:
/// `error!(Alignment { expected: 4, got: rows }, "expected 4 rows, got {rows}")`.
#[macro_export]
macro_rules! error {
    ($kind:ident $({ $($fact:ident: $value:expr),+ $(,)? })?, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+)) $($(.$fact($value))+)?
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
    /// A constant, so that reporting it needs no memory.
    pub const OUT_OF_MEMORY: Self =
        Self { kind: ErrorKind::OutOfMemory, message: Cow::Borrowed("out of memory"), facts: None };

    pub fn new(kind: ErrorKind, message: String) -> Self {
        Self { kind, message: message.into(), facts: None }
    }

    pub fn facts(&self) -> Option<&Facts> {
        self.facts.as_deref()
    }

    /// Names the field that the error is about, in its facts and at the start of its message.
    pub fn in_field(self, field: &str) -> Self {
        if self.kind == ErrorKind::OutOfMemory {
            return self;
        }
        Self { message: format!("{field}: {}", self.message).into(), ..self }.field(field)
    }

    /// Appends to the message.
    pub fn adding(self, more: &str) -> Self {
        Self { message: format!("{}{more}", self.message).into(), ..self }
    }

    pub fn field(self, field: &str) -> Self {
        self.with(|facts| facts.field = Some(field.to_owned()))
    }

    pub fn expected(self, fact: impl Into<Fact>) -> Self {
        self.with(|facts| facts.expected = Some(fact.into()))
    }

    pub fn got(self, fact: impl Into<Fact>) -> Self {
        self.with(|facts| facts.got = Some(fact.into()))
    }

    pub fn position(self, position: usize) -> Self {
        self.with(|facts| facts.position = Some(position))
    }

    pub fn remedy(self, code: impl Into<Option<&'static str>>) -> Self {
        self.with(|facts| facts.remedy = code.into())
    }

    fn with(mut self, set: impl FnOnce(&mut Facts)) -> Self {
        set(self.facts.get_or_insert_default());
        self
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
        Self::OUT_OF_MEMORY
    }
}

/// Quotes a name that came from the input, shortened so that a message never contains a whole payload.
pub(crate) fn quoted(name: &[u8]) -> String {
    const LONGEST: usize = 16;
    let ellipsis = if name.len() > LONGEST { "..." } else { "" };
    format!("'{}{ellipsis}'", name[..name.len().min(LONGEST)].escape_ascii())
}
