//! Token ids and logprobs as flat `bytes`, which numpy can view and nobody can change.

use bytemuck::Pod;
use pyo3::buffer::{Element, PyBuffer};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyInt, PyList};
use routed_experts_core::Error;
use routed_experts_core::wire::json;

use crate::errors::Result;
use crate::{Any, new_bytes};

/// A list of ids from 0 to 2^31 - 1.
#[pyclass(frozen, module = "routed_experts._core")]
pub struct TokenIds {
    /// As int32.
    #[pyo3(get)]
    data: Py<PyBytes>,
}

impl TokenIds {
    pub fn of(py: Python<'_>, ids: &[i32]) -> PyResult<Self> {
        Ok(Self { data: new_bytes(py, bytemuck::cast_slice(ids))?.unbind() })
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
            values: new_bytes(py, bytemuck::cast_slice(&logprobs.values))?.unbind(),
            token_ids: new_bytes(py, bytemuck::cast_slice(&logprobs.token_ids))?.unbind(),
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

/// Token ids as int32, if they are plain: a list of ints, or a flat int32 or int64 array, from 0 to 2^31 - 1.
#[pyfunction]
pub fn plain_token_ids<'py>(ids: &Any<'py>) -> Result<Option<Bound<'py, PyBytes>>> {
    let narrow = if let Ok(list) = ids.cast_exact::<PyList>() {
        narrowed(list.iter().map(|id| id.cast_exact::<PyInt>().ok().and_then(|id| id.extract().ok()).unwrap_or(-1)))?
    } else if let Some(ids) = flat_array::<i32>(ids)? {
        (ids.iter().fold(0, |all_bits, id| all_bits | id) >= 0).then_some(ids)
    } else if let Some(ids) = flat_array::<i64>(ids)? {
        narrowed(ids.into_iter())?
    } else {
        None
    };
    Ok(narrow.map(|narrow| new_bytes(ids.py(), bytemuck::cast_slice(&narrow))).transpose()?)
}

fn flat_array<T: Element + Pod>(array: &Any<'_>) -> Result<Option<Vec<T>>> {
    // PyO3 takes a big-endian format for a native one, so any format that states a byte order is left to numpy.
    let is_plain = |buffer: &PyBuffer<T>| buffer.dimensions() == 1 && buffer.format().count_bytes() == 1;
    let Some(buffer) = PyBuffer::<T>::get(array).ok().filter(is_plain) else { return Ok(None) };
    let mut items = bytemuck::try_zeroed_vec(buffer.item_count()).map_err(|()| Error::OUT_OF_MEMORY)?;
    buffer.copy_to_slice(array.py(), &mut items)?;
    Ok(Some(items))
}

fn narrowed(ids: impl ExactSizeIterator<Item = i64>) -> Result<Option<Vec<i32>>> {
    let (mut narrow, mut all_bits) = (Vec::new(), 0);
    narrow.try_reserve_exact(ids.len()).map_err(Error::from)?;
    narrow.extend(ids.inspect(|id| all_bits |= id).map(|id| id as i32));
    Ok((all_bits >> 31 == 0).then_some(narrow))
}
