//! Core errors as the package's exceptions.
//!
//! No Python code may run from here. If the interpreter exits meanwhile, it ends the thread by
//! unwinding, which aborts the process when that crosses Rust's frames.

use pyo3::exceptions::{PyMemoryError, PyRuntimeError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;
use routed_experts_core::{Error, ErrorKind, Fact};

/// The exception classes by name, and the advice for each remedy.
static REGISTERED: PyOnceLock<(Py<PyDict>, Py<PyDict>)> = PyOnceLock::new();

/// Called once, by the module that defines the exceptions.
#[pyfunction]
pub fn register_errors(py: Python<'_>, classes: Py<PyDict>, advice: Py<PyDict>) {
    REGISTERED.get_or_init(py, || (classes, advice));
}

/// A `PyErr` that `?` can also make from a core error.
pub enum Raised {
    Core(Error),
    Python(PyErr),
}

pub type Result<T> = std::result::Result<T, Raised>;

impl From<Error> for Raised {
    fn from(error: Error) -> Self {
        Self::Core(error)
    }
}

impl From<PyErr> for Raised {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Raised> for PyErr {
    fn from(raised: Raised) -> Self {
        match raised {
            Raised::Python(error) => error,
            Raised::Core(error) => {
                Python::attach(|py| exception(py, &error).map_or_else(|other| other, Self::from_value))
            }
        }
    }
}

fn exception<'py>(py: Python<'py>, error: &Error) -> PyResult<Bound<'py, PyAny>> {
    let name = match error.kind {
        ErrorKind::Usage => "RoutingError",
        ErrorKind::Format => "FormatError",
        ErrorKind::Alignment => "AlignmentError",
        ErrorKind::Missing => "MissingRoutingError",
        ErrorKind::Invalid => "InvalidRoutingError",
        ErrorKind::Limit => "LimitError",
        ErrorKind::OutOfMemory => return py.get_type::<PyMemoryError>().call1((&*error.message,)),
    };
    let (classes, advice) = REGISTERED.get(py).ok_or_else(|| PyRuntimeError::new_err(error.to_string()))?;
    let class = classes.bind(py).as_any().get_item(name)?;
    let facts = error.facts().cloned().unwrap_or_default();
    let message = match facts.remedy {
        Some(remedy) => format!("{error}. {}", advice.bind(py).as_any().get_item(remedy)?),
        None => error.to_string(),
    };
    // `__new__` is written in C, while calling the class would run its Python `__init__`.
    let exception = class.call_method1("__new__", (&class, message))?;
    exception.setattr("_problem", &*error.message)?;
    exception.setattr("field", facts.field)?;
    exception.setattr("position", facts.position)?;
    exception.setattr("remedy", facts.remedy)?;
    for (name, fact) in [("expected", facts.expected), ("got", facts.got)] {
        match fact {
            Some(Fact::Number(number)) => exception.setattr(name, number)?,
            Some(Fact::Name(text)) => exception.setattr(name, text)?,
            Some(Fact::Pair(layers, top_k)) => exception.setattr(name, (layers, top_k))?,
            None => {}
        }
    }
    Ok(exception)
}
