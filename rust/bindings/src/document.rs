//! One JSON document of a reply: a whole body, or a body or an event that came in pieces.

use std::ops::Range;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use routed_experts_core::decode::push;
use routed_experts_core::wire::json::{self, BodyText, Detail};
use routed_experts_core::{Memory, error};

use crate::args::Options;
use crate::detach_if_large;
use crate::errors::Result;
use crate::export::OwnedBytes;
use crate::foreign::borrow;
use crate::json::{RoutingText, build};
use crate::text::Text;
use crate::{Any, new_bytes};

#[pyclass(module = "routed_experts._core")]
pub struct Document {
    /// If the document came in pieces, each routing text in this is a placeholder, which `arrived` resolves.
    #[pyo3(get)]
    json: Py<PyBytes>,
    event: Option<String>,
    arrived: Option<push::Document>,
    /// From the last parse: where routing lies in `json`, and the texts whose end was guessed.
    routing: Vec<Range<usize>>,
    guesses: Vec<Arc<BodyText>>,
}

impl Document {
    pub fn arrived(py: Python<'_>, mut document: push::Document, event: Option<String>) -> PyResult<Self> {
        let json = new_bytes(py, &std::mem::take(&mut document.json))?.unbind();
        Ok(Self { event, arrived: Some(document), ..Self::new(json) })
    }
}

#[pymethods]
impl Document {
    /// A whole body in UTF-8, which is read in place.
    #[new]
    fn new(json: Py<PyBytes>) -> Self {
        Self { json, event: None, arrived: None, routing: Vec::new(), guesses: Vec::new() }
    }

    /// The name of a server-sent event, which may be empty. `None` for a body.
    #[getter]
    fn event(&self) -> Option<&str> {
        self.event.as_deref()
    }

    /// Parses the fields that `Place` knows. With `guess`, the ends of long routing texts are guessed, and nothing
    /// derived from the result may be used until `guessed_right` has returned true.
    fn parse<'py>(&mut self, py: Python<'py>, options: &Options, guess: bool) -> Result<Any<'py>> {
        let (body, threads) = (self.json.bind(py), options.0.threads);
        let (bytes, detail) = (body.as_bytes(), if guess { Detail::ReplyByGuess } else { Detail::Reply });
        let mut parsed = detach_if_large(py, bytes.len(), || match json::parse(bytes, detail, threads) {
            // A wrong guess may have caused the error.
            Err(_) if guess => json::parse(bytes, Detail::Reply, threads),
            outcome => outcome,
        })
        .map_err(|error| error.into_error(|at| self.arrived.as_ref().map_or(at, |cuts| cuts.original_offset(at))))?;
        (self.routing, self.guesses) = (std::mem::take(&mut parsed.routing), Vec::new());

        let placeholder = |document: &push::Document, number: &[u8]| {
            document
                .text(number)
                .cloned()
                .ok_or_else(|| error!(Format, "the body is not valid JSON around its routing"))
        };
        build(body, parsed, &mut |text| {
            let memory: Arc<dyn Memory> = match (&self.arrived, text) {
                (Some(document), RoutingText::InBody { range, .. }) => placeholder(document, &bytes[range])?,
                (Some(document), RoutingText::Unescaped(text)) => placeholder(document, &text)?,
                (None, RoutingText::InBody { range, is_guessed }) => {
                    let text = Arc::new(BodyText::new(borrow(body, "body")?, range));
                    self.guesses.extend(is_guessed.then(|| text.clone()));
                    text
                }
                (None, RoutingText::Unescaped(text)) => Arc::new(text),
            };
            Ok(Bound::new(py, Text(memory))?.into_any())
        })
    }

    /// Whether each text really ends where it was guessed to. Only what has not been decoded since is searched.
    fn guessed_right(&self, py: Python<'_>, options: &Options) -> bool {
        self.guesses
            .iter()
            .all(|text| detach_if_large(py, text.unconfirmed_len(), || text.confirm_end(options.0.threads)))
    }

    /// A copy of the parsed JSON, with null in place of its routing.
    fn without_routing(&self, py: Python<'_>) -> Result<OwnedBytes> {
        let body = self.json.as_bytes(py);
        let size = body.len() - self.routing.iter().map(Range::len).sum::<usize>();
        let copy = detach_if_large(py, size, || json::without_routing(body, &self.routing))?;
        Ok(OwnedBytes::new(copy, false))
    }
}
