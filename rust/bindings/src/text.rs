//! Routing text that Python passes on without looking into it.

use std::sync::Arc;

use pyo3::prelude::*;
use routed_experts_core::decode::push::Document;
use routed_experts_core::wire::json::GuessedText;
use routed_experts_core::{Memory, fail};

use crate::args::Options;
use crate::detach_if_large;
use crate::errors::Result;

/// Text that was decoded as it arrived, or whose end was guessed.
#[pyclass(frozen, module = "routed_experts._core")]
pub struct Text {
    pub memory: Arc<dyn Memory>,
    guess: Option<Arc<GuessedText>>,
}

impl Text {
    pub fn arrived(document: &Document, placeholder: &[u8]) -> Result<Self> {
        let Some(memory) = document.text(placeholder) else {
            fail!(Format, "the body is not valid JSON around its routing")
        };
        Ok(Self { memory: memory.clone(), guess: None })
    }

    pub fn guessed(guess: GuessedText) -> Self {
        let guess = Arc::new(guess);
        Self { memory: guess.clone(), guess: Some(guess) }
    }
}

#[pymethods]
impl Text {
    fn __len__(&self) -> usize {
        self.memory.size()
    }

    /// Whether it does end where it was taken to.
    fn is_whole(&self, py: Python<'_>, options: &Options) -> bool {
        let confirm =
            |guess: &Arc<GuessedText>| detach_if_large(py, guess.unconfirmed(), || guess.is_right(options.0.threads));
        self.guess.as_ref().is_none_or(confirm)
    }
}
