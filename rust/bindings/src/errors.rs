//! The exception classes, and the mapping onto them.

use pyo3::create_exception;
use pyo3::exceptions::{PyMemoryError, PyValueError};
use pyo3::prelude::*;
use routed_experts_core::{Error, ErrorKind};

create_exception!(routed_experts, RoutingError, PyValueError, "The base of this package's errors, and a bad option.");
create_exception!(routed_experts, FormatError, RoutingError, "The input is not a reply or a payload that can be read.");
create_exception!(routed_experts, AlignmentError, RoutingError, "The rows do not match the tokens, or each other.");
create_exception!(routed_experts, MissingRoutingError, RoutingError, "Routing that is needed is absent.");
create_exception!(routed_experts, InvalidRoutingError, RoutingError, "An id is out of range, or the content is bad.");
create_exception!(routed_experts, LimitError, RoutingError, "The input is past a limit on size or nesting.");

/// A `PyErr` that `?` can also make from a core error.
pub struct Raised(PyErr);

pub type Result<T> = std::result::Result<T, Raised>;

impl From<Error> for Raised {
    fn from(Error { kind, message }: Error) -> Self {
        Self(match kind {
            ErrorKind::Usage => RoutingError::new_err(message),
            ErrorKind::Format => FormatError::new_err(message),
            ErrorKind::Alignment => AlignmentError::new_err(message),
            ErrorKind::Missing => MissingRoutingError::new_err(message),
            ErrorKind::Invalid => InvalidRoutingError::new_err(message),
            ErrorKind::Limit => LimitError::new_err(message),
            ErrorKind::OutOfMemory => PyMemoryError::new_err(message),
        })
    }
}

impl From<PyErr> for Raised {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Raised> for PyErr {
    fn from(raised: Raised) -> Self {
        raised.0
    }
}
