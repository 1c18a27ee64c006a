//! Routing text that Python passes on without looking into it.

use std::sync::Arc;

use pyo3::prelude::*;
use routed_experts_core::{Error, Memory};

use crate::detach_if_large;
use crate::errors::Result;

/// A part of a body, or ids that were decoded as the text arrived.
#[pyclass(frozen, module = "routed_experts._core")]
pub struct Text(pub Arc<dyn Memory>);

#[pymethods]
impl Text {
    fn __len__(&self) -> usize {
        self.0.size()
    }

    /// The same text in memory of its own, so that its body can be freed.
    fn copy(&self, py: Python<'_>) -> Result<Self> {
        let Some(text) = self.0.stable() else { return Ok(Self(self.0.clone())) };
        let mut copy = Vec::new();
        copy.try_reserve_exact(text.len()).map_err(Error::from)?;
        detach_if_large(py, text.len(), || copy.extend_from_slice(text));
        Ok(Self(Arc::new(copy)))
    }
}
