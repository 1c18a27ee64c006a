//! Rust values as Python objects. PyO3's own conversions panic when memory runs out, and these raise `MemoryError`.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use crate::objects::{self, Any};

/// Wraps each number, text, tuple or list that is handed to PyO3, so that [`IntoObject`] converts it.
#[derive(Clone, Copy)]
pub struct Fallible<T>(pub T);

impl<'py, T: IntoObject<'py>> IntoPyObject<'py> for Fallible<T> {
    type Target = PyAny;
    type Output = Any<'py>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Any<'py>> {
        self.0.into_object(py)
    }
}

pub trait IntoObject<'py> {
    fn into_object(self, py: Python<'py>) -> PyResult<Any<'py>>;
}

impl<'py> IntoObject<'py> for i64 {
    fn into_object(self, py: Python<'py>) -> PyResult<Any<'py>> {
        objects::int(py, self)
    }
}

impl<'py> IntoObject<'py> for usize {
    fn into_object(self, py: Python<'py>) -> PyResult<Any<'py>> {
        objects::count(py, self)
    }
}

impl<'py> IntoObject<'py> for &str {
    fn into_object(self, py: Python<'py>) -> PyResult<Any<'py>> {
        Ok(objects::string(py, self)?.into_any())
    }
}

impl<'py, T> IntoObject<'py> for Bound<'py, T> {
    fn into_object(self, _: Python<'py>) -> PyResult<Any<'py>> {
        Ok(self.into_any())
    }
}

impl<'py, T: IntoObject<'py>> IntoObject<'py> for Option<T> {
    fn into_object(self, py: Python<'py>) -> PyResult<Any<'py>> {
        self.map_or_else(|| Ok(py.None().into_bound(py)), |value| value.into_object(py))
    }
}

macro_rules! tuple_into_object {
    ($($Item:ident $index:tt),+) => {
        impl<'py, $($Item: IntoObject<'py>),+> IntoObject<'py> for ($($Item,)+) {
            fn into_object(self, py: Python<'py>) -> PyResult<Any<'py>> {
                Ok(objects::tuple(py, [$(self.$index.into_object(py)?),+])?.into_any())
            }
        }
    };
}

tuple_into_object!(A 0);
tuple_into_object!(A 0, B 1);
tuple_into_object!(A 0, B 1, C 2);
tuple_into_object!(A 0, B 1, C 2, D 3, E 4);

pub fn list_of<'py>(py: Python<'py>, items: impl IntoIterator<Item: IntoObject<'py>>) -> PyResult<Bound<'py, PyList>> {
    let list = objects::list(py)?;
    items.into_iter().try_for_each(|item| list.append(Fallible(item)))?;
    Ok(list)
}

pub fn dict_of<'py, const N: usize>(py: Python<'py>, fields: [(&str, Any<'py>); N]) -> PyResult<Bound<'py, PyDict>> {
    let dict = objects::dict(py)?;
    fields.into_iter().try_for_each(|(name, value)| dict.set_item(Fallible(name), value))?;
    Ok(dict)
}

pub fn attribute<'py>(object: &Any<'py>, name: &str) -> PyResult<Any<'py>> {
    object.getattr(objects::string(object.py(), name)?)
}

/// `arguments` is a tuple.
pub fn call<'py>(function: &Any<'py>, arguments: impl IntoObject<'py>) -> PyResult<Any<'py>> {
    function.call1(arguments.into_object(function.py())?.cast_into::<PyTuple>()?)
}

pub fn call_method<'py>(object: &Any<'py>, name: &str, arguments: impl IntoObject<'py>) -> PyResult<Any<'py>> {
    call(&attribute(object, name)?, arguments)
}
