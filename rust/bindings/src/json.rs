//! Python objects for a parsed body.

use std::borrow::Cow;
use std::cell::Cell;
use std::ops::Range;

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyMemoryView, PySlice, PyString};
use routed_experts_core::error;
use routed_experts_core::wire::json::{self, Detail, Node, ParseError, Parsed};

use crate::arrays::{Logprobs, TokenIds};
use crate::detach_if_large;
use crate::errors::Result;
use crate::source::Source;
use crate::{Any, new_bytes};

/// Any JSON, with its routing text as memoryviews.
#[pyfunction]
pub fn loads<'py>(body: &Bound<'py, PyBytes>) -> Result<Any<'py>> {
    let (py, bytes) = (body.py(), body.as_bytes());
    let parsed = detach_if_large(py, bytes.len(), || json::parse(bytes, Detail::Everything, None));
    build(body, parsed.map_err(|error| error.into_error(|offset| offset))?, &mut |text| {
        Ok(match text {
            RoutingText::InBody { range, .. } => {
                // `PySlice::new` leaks its integers in PyO3 0.30.
                let slice = py.get_type::<PySlice>().call1((range.start, range.end))?;
                PyMemoryView::from(body)?.get_item(slice)?
            }
            RoutingText::Unescaped(text) => PyMemoryView::from(new_bytes(py, &text)?.as_any())?.into_any(),
        })
    })
}

pub enum RoutingText {
    InBody { range: Range<usize>, is_guessed: bool },
    Unescaped(Vec<u8>),
}

/// `as_text` makes the Python value for each routing text.
pub fn build<'py>(
    body: &Bound<'py, PyBytes>,
    parsed: Parsed,
    as_text: &mut dyn FnMut(RoutingText) -> Result<Any<'py>>,
) -> Result<Any<'py>> {
    let mut builder = Builder { body, nodes: parsed.nodes.into_iter(), as_text, keys: KEYS.take() };
    builder.keys.resize_with(CACHED_KEYS, || None);
    let value = builder.value();
    KEYS.set(builder.keys);
    value
}

const CACHED_KEYS: usize = 256;
const LONGEST_CACHED_KEY: usize = 32;

/// Keys as they stand in the JSON, with their Python strings, by hash.
type KeyCache = Vec<Option<(Vec<u8>, Py<PyAny>)>>;

thread_local! {
    /// Replies, events and logprob entries repeat the same few keys, whose strings need not be made and hashed again.
    static KEYS: Cell<KeyCache> = const { Cell::new(Vec::new()) };
}

struct Builder<'a, 'py> {
    body: &'a Bound<'py, PyBytes>,
    nodes: std::vec::IntoIter<Node>,
    as_text: &'a mut dyn FnMut(RoutingText) -> Result<Any<'py>>,
    keys: KeyCache,
}

impl<'py> Builder<'_, 'py> {
    fn value(&mut self) -> Result<Any<'py>> {
        let py = self.body.py();
        Ok(match self.nodes.next().expect("each list and object has the values that it counts") {
            Node::Null => py.None().into_bound(py),
            Node::Bool(flag) => PyBool::new(py, flag).to_owned().into_any(),
            Node::Int(int) => PyInt::new(py, int).into_any(),
            Node::BigInt(digits) => py
                .get_type::<PyInt>()
                .call1((self.string(digits.clone())?,))
                .map_err(|_| error!(Limit, "the body holds an integer of {} digits", digits.len()))?,
            Node::Float(float) => PyFloat::new(py, float).into_any(),
            Node::Str(contents) => self.string(contents)?,
            Node::List(items) => {
                let list = PyList::empty(py);
                for _ in 0..items {
                    list.append(self.value()?)?;
                }
                list.into_any()
            }
            Node::Object(members) => {
                let object = PyDict::new(py);
                for _ in 0..members {
                    object.set_item(self.key()?, self.value()?)?;
                }
                object.into_any()
            }
            Node::Text(range) => (self.as_text)(RoutingText::InBody { range, is_guessed: false })?,
            Node::GuessedText(range) => (self.as_text)(RoutingText::InBody { range, is_guessed: true })?,
            Node::EscapedText(contents) => {
                let text = self.unescaped_text(contents)?;
                (self.as_text)(RoutingText::Unescaped(text))?
            }
            Node::TokenIds(ids) => Bound::new(py, TokenIds::of(py, &ids)?)?.into_any(),
            Node::Logprobs(logprobs) => Bound::new(py, Logprobs::of(py, &logprobs)?)?.into_any(),
            Node::NestedLists(source) => Bound::new(py, Source(*source))?.into_any(),
        })
    }

    fn key(&mut self) -> Result<Any<'py>> {
        let Some(Node::Str(contents)) = self.nodes.next() else { unreachable!("each member begins with its key") };
        let raw = &self.body.as_bytes()[contents.clone()];
        let slot = raw.iter().fold(0usize, |hash, &byte| hash.wrapping_mul(31).wrapping_add(byte.into())) % CACHED_KEYS;
        if let Some((cached, key)) = &self.keys[slot]
            && *cached == raw
        {
            return Ok(key.bind(self.body.py()).clone());
        }
        let key = self.string(contents)?;
        if raw.len() <= LONGEST_CACHED_KEY {
            self.keys[slot] = Some((raw.to_vec(), key.clone().unbind()));
        }
        Ok(key)
    }

    fn string(&self, contents: Range<usize>) -> Result<Any<'py>> {
        match json::unescape(self.body.as_bytes(), contents.clone()) {
            Ok(text) => Ok(PyString::from_bytes(self.body.py(), text.as_bytes())?.into_any()),
            Err(error) => self.string_with_surrogates(contents, error),
        }
    }

    fn unescaped_text(&self, contents: Range<usize>) -> Result<Vec<u8>> {
        let (py, body) = (self.body.py(), self.body.as_bytes());
        match detach_if_large(py, contents.len(), || json::unescape(body, contents.clone()).map(Cow::into_owned)) {
            Ok(text) => Ok(text.into_bytes()),
            Err(error) => {
                let text = self.string_with_surrogates(contents, error)?;
                Ok(text.call_method1("encode", ("utf-8", "surrogatepass"))?.extract()?)
            }
        }
    }

    /// Rust has no string that can hold a lone surrogate, so the C scanner of Python's `json` reads these.
    #[cold]
    fn string_with_surrogates(&self, contents: Range<usize>, error: ParseError) -> Result<Any<'py>> {
        let py = self.body.py();
        let quoted = new_bytes(py, &self.body.as_bytes()[contents.start..=contents.end])?;
        match (&error, quoted.call_method1("decode", ("utf-8", "surrogatepass"))) {
            (ParseError::NotUnicode { .. }, Ok(text)) => {
                Ok(py.import("_json")?.call_method1("scanstring", (text, 0))?.get_item(0)?)
            }
            _ => Err(error.into_error(|offset| offset).into()),
        }
    }
}
