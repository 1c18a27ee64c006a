//! Builds Python objects for the core's JSON walk.

use pyo3::exceptions::PyUnicodeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyInt, PyList, PyMemoryView, PyRange, PySlice, PyString};
use routed_experts_core::decode::push::Document;
use routed_experts_core::error;
use routed_experts_core::wire::json::{self, Builder, Detail, Fault, GuessedText, Leaf, Place};

use crate::args::{Any, Options};
use crate::errors::{Raised, Result};
use crate::foreign::borrow;
use crate::objects;
use crate::source::Source;
use crate::text::Text;

/// Raises `UnicodeError` for a body that only a more lenient parser can read.
///
/// Given `guesses`, the end of long routing text is guessed. Each such text is added to that list, and
/// nothing that comes of the parse may be used unless each of them `is_whole`.
#[pyfunction]
pub fn parse_json<'py>(
    body: &Bound<'py, PyBytes>,
    routing_only: bool,
    guesses: Option<&Bound<'py, PyList>>,
    options: &Options,
) -> Result<Any<'py>> {
    let detail = match (routing_only, guesses) {
        (false, _) => Detail::Everything,
        (true, None) => Detail::RoutingOnly,
        (true, Some(_)) => Detail::RoutingByGuess,
    };
    Objects { guesses, ..Objects::new(body) }.parse(detail, options.0.threads)
}

/// `json` is the document's own.
pub fn parse_document<'py>(json: &Bound<'py, PyBytes>, document: &Document, detail: Detail) -> Result<Any<'py>> {
    Objects { document: Some(document), ..Objects::new(json) }.parse(detail, Some(1))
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

enum Failure {
    Json(Fault),
    Other(Raised),
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Json(fault)
    }
}

impl<E: Into<Raised>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Other(error.into())
    }
}

type Built<T> = std::result::Result<T, Failure>;

const CACHED_KEYS: usize = 64;

struct Objects<'a, 'py> {
    body: &'a Bound<'py, PyBytes>,
    /// Set if the body's routing text has been cut out.
    document: Option<&'a Document>,
    guesses: Option<&'a Bound<'py, PyList>>,
    /// Logprob entries repeat a few keys many thousand times.
    keys: [Option<Bound<'py, PyString>>; CACHED_KEYS],
}

impl<'a, 'py> Objects<'a, 'py> {
    fn new(body: &'a Bound<'py, PyBytes>) -> Self {
        Self { body, document: None, guesses: None, keys: [const { None }; CACHED_KEYS] }
    }

    fn parse(mut self, detail: Detail, threads: Option<usize>) -> Result<Any<'py>> {
        json::parse(self.body.as_bytes(), &mut self, detail, threads).map_err(|failure| match failure {
            Failure::Other(raised) => raised,
            Failure::Json(fault) => {
                match fault
                    .into_error(|offset| self.document.map_or(offset, |document| document.original_offset(offset)))
                {
                    Some(error) => error.into(),
                    None => PyUnicodeError::new_err("the body holds a string that is not Unicode").into(),
                }
            }
        })
    }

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
    type Error = Failure;

    #[inline]
    fn leaf(&mut self, leaf: Leaf<'_>) -> Built<Any<'py>> {
        let py = self.body.py();
        let arrived = |document, placeholder| Ok(Bound::new(py, Text::arrived(document, placeholder)?)?.into_any());
        Ok(match leaf {
            Leaf::Null => py.None().into_bound(py),
            Leaf::Bool(flag) => PyBool::new(py, flag).to_owned().into_any(),
            Leaf::Int(int) => objects::int(py, int)?,
            Leaf::BigInt(digits) => (py.get_type::<PyInt>().call1((PyString::from_bytes(py, digits)?,)))
                .map_err(|_| error!(Limit, "the body holds an integer of {} digits", digits.len()))?,
            Leaf::Float(float) => objects::float(py, float)?,
            Leaf::Str(text) => PyString::from_bytes(py, text.as_bytes())?.into_any(),
            Leaf::GuessedText(range) => {
                let text = Bound::new(py, Text::guessed(GuessedText::new(borrow(self.body, "body")?, range)))?;
                self.guesses.map_or(Ok(()), |guesses| guesses.append(&text))?;
                text.into_any()
            }
            Leaf::Text(range) => {
                if let Some(document) = self.document {
                    return arrived(document, &self.body.as_bytes()[range]);
                }
                // `PySlice::new` leaks its integers in PyO3 0.30.
                let slice = py.get_type::<PySlice>().call1((range.start, range.end))?;
                PyMemoryView::from(self.body)?.get_item(slice)?
            }
            Leaf::UnescapedText(text) => match self.document {
                Some(document) => return arrived(document, text.as_bytes()),
                None => PyMemoryView::from(objects::bytes(py, text.as_bytes())?.as_any())?.into_any(),
            },
            Leaf::TokenIds(ids) => {
                let bytes = objects::bytes(py, bytemuck::cast_slice(&ids))?;
                PyMemoryView::from(bytes.as_any())?.call_method1(intern!(py, "cast"), (intern!(py, "i"),))?
            }
            Leaf::Count(count) => PyRange::new(py, 0, count as isize)?.into_any(),
            Leaf::Rows(source) => Bound::new(py, Source(source))?.into_any(),
        })
    }

    fn new_list(&mut self) -> Built<Self::List> {
        Ok(objects::list(self.body.py())?)
    }

    fn push(&mut self, list: &mut Self::List, item: Any<'py>) -> Built<()> {
        Ok(list.append(item)?)
    }

    fn end_list(&mut self, list: Self::List) -> Any<'py> {
        list.into_any()
    }

    fn new_object(&mut self) -> Built<Self::Object> {
        Ok(objects::dict(self.body.py())?)
    }

    fn insert(&mut self, object: &mut Self::Object, key: &str, value: Any<'py>) -> Built<()> {
        Ok(object.set_item(self.key(key)?, value)?)
    }

    fn end_object(&mut self, object: Self::Object) -> Any<'py> {
        object.into_any()
    }

    fn unlocked<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.body.py().detach(work)
    }
}
