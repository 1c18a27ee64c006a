//! Constructors that raise `MemoryError` where PyO3's own would panic.

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString, PyTuple};

pub type Any<'py> = Bound<'py, PyAny>;

pub fn int(py: Python<'_>, value: i64) -> PyResult<Any<'_>> {
    // SAFETY: the thread is attached, and the call gives a new reference, or null with an error set.
    unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyLong_FromLongLong(value)) }
}

pub fn count(py: Python<'_>, value: usize) -> PyResult<Any<'_>> {
    // SAFETY: as in `int`.
    unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyLong_FromSize_t(value)) }
}

pub fn string<'py>(py: Python<'py>, text: &str) -> PyResult<Bound<'py, PyString>> {
    PyString::from_bytes(py, text.as_bytes())
}

pub fn float(py: Python<'_>, value: f64) -> PyResult<Any<'_>> {
    // SAFETY: as in `int`.
    unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyFloat_FromDouble(value)) }
}

pub fn list(py: Python<'_>) -> PyResult<Bound<'_, PyList>> {
    // SAFETY: as in `int`, and the new object is a list.
    unsafe { Ok(Bound::from_owned_ptr_or_err(py, ffi::PyList_New(0))?.cast_into_unchecked()) }
}

pub fn tuple<'py, const N: usize>(py: Python<'py>, items: [Any<'py>; N]) -> PyResult<Bound<'py, PyTuple>> {
    // SAFETY: as in `int`, and the new object is a tuple. Nothing else refers to it and each index is in range,
    // so setting an item cannot fail. It takes over the item's reference.
    unsafe {
        let tuple = Bound::from_owned_ptr_or_err(py, ffi::PyTuple_New(N as ffi::Py_ssize_t))?;
        for (index, item) in (0..).zip(items) {
            ffi::PyTuple_SetItem(tuple.as_ptr(), index, item.into_ptr());
        }
        Ok(tuple.cast_into_unchecked())
    }
}

pub fn dict(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    // SAFETY: as in `int`, and the new object is a dict.
    unsafe { Ok(Bound::from_owned_ptr_or_err(py, ffi::PyDict_New())?.cast_into_unchecked()) }
}

pub fn bytes<'py>(py: Python<'py>, contents: &[u8]) -> PyResult<Bound<'py, PyBytes>> {
    let (start, length) = (contents.as_ptr().cast(), contents.len() as ffi::Py_ssize_t);
    // SAFETY: as in `int`. The call only reads `contents`, and the new object is a `bytes`.
    unsafe {
        Ok(Bound::from_owned_ptr_or_err(py, ffi::PyBytes_FromStringAndSize(start, length))?.cast_into_unchecked())
    }
}
