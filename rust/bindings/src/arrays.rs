//! Token ids and logprobs as the parser read them: flat `bytes`, which numpy can view and nobody can change.

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use routed_experts_core::wire::json;

use crate::objects;

/// A list of ids from 0 to 2^31 - 1.
#[pyclass(frozen, module = "routed_experts._core")]
pub struct TokenIds {
    /// As int32.
    #[pyo3(get)]
    data: Py<PyBytes>,
}

impl TokenIds {
    pub fn of(py: Python<'_>, ids: &[i32]) -> PyResult<Self> {
        Ok(Self { data: objects::bytes(py, bytemuck::cast_slice(ids))?.unbind() })
    }
}

#[pymethods]
impl TokenIds {
    fn __len__(&self, py: Python<'_>) -> usize {
        self.data.as_bytes(py).len() / size_of::<i32>()
    }
}

#[pyclass(frozen, get_all, module = "routed_experts._core")]
pub struct Logprobs {
    /// As float32, with NaN where the server sent no number.
    values: Py<PyBytes>,
    /// The token that each entry names as int32, or -1.
    token_ids: Py<PyBytes>,
    has_routing: bool,
}

impl Logprobs {
    pub fn of(py: Python<'_>, logprobs: &json::Logprobs) -> PyResult<Self> {
        Ok(Self {
            values: objects::bytes(py, bytemuck::cast_slice(&logprobs.values))?.unbind(),
            token_ids: objects::bytes(py, bytemuck::cast_slice(&logprobs.token_ids))?.unbind(),
            has_routing: logprobs.has_routing,
        })
    }
}

#[pymethods]
impl Logprobs {
    fn __len__(&self, py: Python<'_>) -> usize {
        self.values.as_bytes(py).len() / size_of::<f32>()
    }
}
