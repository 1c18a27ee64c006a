//! Python objects for a parsed body.

use std::borrow::Cow;
use std::ops::Range;

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyInt, PyMemoryView, PySlice};
use routed_experts_core::error;
use routed_experts_core::wire::json::{self, Detail, Fault, Node, Parsed};

use crate::arrays::{Logprobs, TokenIds};
use crate::detach_if_large;
use crate::errors::Result;
use crate::fallible::{call, call_method};
use crate::objects::{self, Any};
use crate::source::Source;

/// Any JSON, with its routing text as memoryviews.
#[pyfunction]
pub fn loads<'py>(body: &Bound<'py, PyBytes>) -> Result<Any<'py>> {
    let (py, bytes) = (body.py(), body.as_bytes());
    let parsed = detach_if_large(py, bytes.len(), || json::parse(bytes, Detail::Everything, None));
    build(body, parsed.map_err(|fault| fault.into_error(|offset| offset))?, &mut |text| {
        Ok(match text {
            RoutingText::InBody { range, .. } => {
                // `PySlice::new` leaks its integers in PyO3 0.30.
                let slice = call(&py.get_type::<PySlice>(), (range.start, range.end))?;
                PyMemoryView::from(body)?.get_item(slice)?
            }
            RoutingText::Unescaped(text) => PyMemoryView::from(objects::bytes(py, &text)?.as_any())?.into_any(),
        })
    })
}

pub enum RoutingText {
    InBody { range: Range<usize>, is_guessed: bool },
    Unescaped(Vec<u8>),
}

/// `as_text` makes the value that stands for each routing text.
pub fn build<'py>(
    body: &Bound<'py, PyBytes>,
    parsed: Parsed,
    as_text: &mut dyn FnMut(RoutingText) -> Result<Any<'py>>,
) -> Result<Any<'py>> {
    Builder { body, nodes: parsed.nodes.into_iter(), as_text, keys: [const { None }; CACHED_KEYS] }.value()
}

const CACHED_KEYS: usize = 64;

struct Builder<'a, 'py> {
    body: &'a Bound<'py, PyBytes>,
    nodes: std::vec::IntoIter<Node>,
    as_text: &'a mut dyn FnMut(RoutingText) -> Result<Any<'py>>,
    /// Logprob entries repeat a few keys many thousand times.
    keys: [Option<(&'a [u8], Any<'py>)>; CACHED_KEYS],
}

impl<'py> Builder<'_, 'py> {
    fn value(&mut self) -> Result<Any<'py>> {
        let py = self.body.py();
        Ok(match self.nodes.next().expect("each list and object has the values that it counts") {
            Node::Null => py.None().into_bound(py),
            Node::Bool(flag) => PyBool::new(py, flag).to_owned().into_any(),
            Node::Int(int) => objects::int(py, int)?,
            Node::BigInt(digits) => call(&py.get_type::<PyInt>(), (self.string(digits.clone())?,))
                .map_err(|_| error!(Limit, "the body holds an integer of {} digits", digits.len()))?,
            Node::Float(float) => objects::float(py, float)?,
            Node::Str(contents) => self.string(contents)?,
            Node::List(items) => {
                let list = objects::list(py)?;
                for _ in 0..items {
                    list.append(self.value()?)?;
                }
                list.into_any()
            }
            Node::Object(members) => {
                let object = objects::dict(py)?;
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
            Node::Rows(source) => Bound::new(py, Source::new(*source)?)?.into_any(),
        })
    }

    fn key(&mut self) -> Result<Any<'py>> {
        let Some(Node::Str(contents)) = self.nodes.next() else { unreachable!("each member begins with its key") };
        let raw = &self.body.as_bytes()[contents.clone()];
        let slot = raw.iter().fold(0usize, |hash, &byte| hash.wrapping_mul(31).wrapping_add(byte.into())) % CACHED_KEYS;
        if let Some((cached, key)) = &self.keys[slot]
            && *cached == raw
        {
            return Ok(key.clone());
        }
        let key = self.string(contents)?;
        self.keys[slot] = Some((raw, key.clone()));
        Ok(key)
    }

    fn string(&self, contents: Range<usize>) -> Result<Any<'py>> {
        match json::unescape(self.body.as_bytes(), contents.clone()) {
            Ok(text) => Ok(objects::string(self.body.py(), &text)?.into_any()),
            Err(fault) => self.string_with_surrogates(contents, fault),
        }
    }

    fn unescaped_text(&self, contents: Range<usize>) -> Result<Vec<u8>> {
        let (py, body) = (self.body.py(), self.body.as_bytes());
        match detach_if_large(py, contents.len(), || json::unescape(body, contents.clone()).map(Cow::into_owned)) {
            Ok(text) => Ok(text.into_bytes()),
            Err(fault) => {
                let text = self.string_with_surrogates(contents, fault)?;
                Ok(call_method(&text, "encode", ("utf-8", "surrogatepass"))?.extract()?)
            }
        }
    }

    /// Rust has no string that can hold a lone surrogate, so the C scanner of Python's `json` reads these.
    #[cold]
    fn string_with_surrogates(&self, contents: Range<usize>, fault: Fault) -> Result<Any<'py>> {
        let py = self.body.py();
        let quoted = objects::bytes(py, &self.body.as_bytes()[contents.start..=contents.end])?;
        match (&fault, call_method(&quoted, "decode", ("utf-8", "surrogatepass"))) {
            (Fault::NotUnicode { .. }, Ok(text)) => {
                let scanner = py.import(objects::string(py, "_json")?)?;
                Ok(call_method(&scanner, "scanstring", (text, 0_usize))?.get_item(0)?)
            }
            _ => Err(fault.into_error(|offset| offset).into()),
        }
    }
}
