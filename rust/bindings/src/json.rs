//! Builds Python objects for the core's JSON walk.

use pyo3::exceptions::PyUnicodeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyInt, PyList, PyMemoryView, PyRange, PySlice, PyString};
use routed_experts_core::error;
use routed_experts_core::wire::json::{self, Builder, Detail, Fault, Leaf, Place};

use crate::args::{Any, Options};
use crate::errors::{Raised, Result};
use crate::objects;
use crate::source::Source;

/// Raises `UnicodeError` for a body that only a more lenient parser can read.
#[pyfunction]
pub fn parse_json<'py>(body: &Bound<'py, PyBytes>, routing_only: bool, options: &Options) -> Result<Any<'py>> {
    let detail = if routing_only { Detail::RoutingOnly } else { Detail::Everything };
    let mut builder = Objects { body, keys: [const { None }; CACHED_KEYS] };
    json::parse(body.as_bytes(), &mut builder, detail, options.0.threads)
}

/// Whether a string under these object keys is routing text. `None` stands for an item of a list.
#[pyfunction]
pub fn is_routing_text(path: Vec<Option<Bound<'_, PyString>>>) -> bool {
    let step = |place: Place, key: &Option<Bound<'_, PyString>>| match key {
        Some(key) => place.member(&key.to_string_lossy()),
        None => place.item(),
    };
    path.iter().fold(Place::Holder, step).holds_text()
}

impl From<Fault> for Raised {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::NotUnicode => PyUnicodeError::new_err("the body holds a string that is not Unicode").into(),
            Fault::Refused(error) => error.into(),
        }
    }
}

const CACHED_KEYS: usize = 64;

struct Objects<'a, 'py> {
    body: &'a Bound<'py, PyBytes>,
    /// Logprob entries repeat a few keys many thousand times.
    keys: [Option<Bound<'py, PyString>>; CACHED_KEYS],
}

impl<'py> Objects<'_, 'py> {
    fn key(&mut self, key: &str) -> PyResult<&Bound<'py, PyString>> {
        let hash = key.bytes().fold(0usize, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
        let slot = &mut self.keys[hash % CACHED_KEYS];
        let cached = match slot.take() {
            Some(cached) if cached == key => cached,
            _ => PyString::from_bytes(self.body.py(), key.as_bytes())?,
        };
        Ok(slot.insert(cached))
    }
}

impl<'py> Builder for Objects<'_, 'py> {
    type Value = Any<'py>;
    type List = Bound<'py, PyList>;
    type Object = Bound<'py, PyDict>;
    type Error = Raised;

    #[inline]
    fn leaf(&mut self, leaf: Leaf<'_>) -> Result<Any<'py>> {
        let py = self.body.py();
        Ok(match leaf {
            Leaf::Null => py.None().into_bound(py),
            Leaf::Bool(flag) => PyBool::new(py, flag).to_owned().into_any(),
            Leaf::Int(int) => objects::int(py, int)?,
            Leaf::BigInt(digits) => (py.get_type::<PyInt>().call1((PyString::from_bytes(py, digits)?,)))
                .map_err(|_| error!(Limit, "the body holds an integer of {} digits", digits.len()))?,
            Leaf::Float(float) => objects::float(py, float)?,
            Leaf::Str(text) => PyString::from_bytes(py, text.as_bytes())?.into_any(),
            Leaf::Text(range) => {
                // `PySlice::new` leaks its integers in PyO3 0.30.
                let slice = py.get_type::<PySlice>().call1((range.start, range.end))?;
                PyMemoryView::from(self.body)?.get_item(slice)?
            }
            Leaf::UnescapedText(text) => {
                let copy = PyBytes::new_with(py, text.len(), |bytes| {
                    bytes.copy_from_slice(text.as_bytes());
                    Ok(())
                })?;
                PyMemoryView::from(&copy)?.into_any()
            }
            Leaf::Count(count) => PyRange::new(py, 0, count as isize)?.into_any(),
            Leaf::Rows(source) => Bound::new(py, Source(source))?.into_any(),
        })
    }

    fn new_list(&mut self) -> Result<Self::List> {
        Ok(objects::list(self.body.py())?)
    }

    fn push(&mut self, list: &mut Self::List, item: Any<'py>) -> Result<()> {
        Ok(list.append(item)?)
    }

    fn end_list(&mut self, list: Self::List) -> Any<'py> {
        list.into_any()
    }

    fn new_object(&mut self) -> Result<Self::Object> {
        Ok(objects::dict(self.body.py())?)
    }

    fn insert(&mut self, object: &mut Self::Object, key: &str, value: Any<'py>) -> Result<()> {
        Ok(object.set_item(self.key(key)?, value)?)
    }

    fn end_object(&mut self, object: Self::Object) -> Any<'py> {
        object.into_any()
    }

    fn unlocked<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.body.py().detach(work)
    }
}
