//! Core errors as the package's exceptions.
//!
//! No Python code may run from here. If the interpreter exits meanwhile, it ends the thread by
//! unwinding, which aborts the process when that crosses Rust's frames.

use pyo3::PyTypeInfo;
use pyo3::exceptions::{PyMemoryError, PyRuntimeError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyInt};
use routed_experts_core::{Error, ErrorKind, Fact};

use crate::fallible::{Fallible, IntoObject, call, call_method};
use crate::objects;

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

/// One of Python's own exceptions, or `MemoryError` if there is no room for it.
pub fn builtin<Class: PyTypeInfo>(py: Python<'_>, message: &str) -> PyErr {
    call(&py.get_type::<Class>(), (message,)).map_or_else(|other| other, PyErr::from_value)
}

fn exception<'py>(py: Python<'py>, error: &Error) -> PyResult<Bound<'py, PyAny>> {
    let name = match error.kind {
        ErrorKind::Usage => "RoutingError",
        ErrorKind::Format => "FormatError",
        ErrorKind::Alignment => "AlignmentError",
        ErrorKind::Missing => "MissingRoutingError",
        ErrorKind::Invalid => "InvalidRoutingError",
        ErrorKind::Limit => "LimitError",
        ErrorKind::OutOfMemory if *error == Error::OUT_OF_MEMORY => return py.get_type::<PyMemoryError>().call0(),
        ErrorKind::OutOfMemory => return call(&py.get_type::<PyMemoryError>(), (&*error.message,)),
    };
    let (classes, advice) = REGISTERED.get(py).ok_or_else(|| builtin::<PyRuntimeError>(py, &error.to_string()))?;
    let class = classes.bind(py).as_any().get_item(Fallible(name))?;
    let facts = error.facts().cloned().unwrap_or_default();
    let message = match facts.remedy {
        Some(remedy) => format!("{error}. {}", advice.bind(py).as_any().get_item(Fallible(remedy))?),
        None => error.to_string(),
    };
    // `__new__` is written in C, while calling the class would run its Python `__init__`.
    let exception = call_method(&class, "__new__", (class.clone(), &*message))?;
    for (name, value) in [
        ("_problem", (*error.message).into_object(py)?),
        ("field", facts.field.as_deref().into_object(py)?),
        ("position", facts.position.into_object(py)?),
        ("remedy", facts.remedy.into_object(py)?),
    ] {
        exception.setattr(objects::string(py, name)?, value)?;
    }
    for (name, fact) in [("expected", facts.expected), ("got", facts.got)] {
        let value = match fact {
            // As digits, because the number may not fit in 64 bits.
            Some(Fact::Number(number)) => call(&py.get_type::<PyInt>(), (&*number.to_string(),))?,
            Some(Fact::Name(text)) => text.as_str().into_object(py)?,
            Some(Fact::Pair(layers, top_k)) => (layers, top_k).into_object(py)?,
            None => continue,
        };
        exception.setattr(objects::string(py, name)?, value)?;
    }
    Ok(exception)
}
