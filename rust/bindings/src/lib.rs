//! `routed_experts._core`: argument conversion, buffer export and error mapping. All of it is private.

mod analysis;
mod args;
mod arrays;
mod batch;
mod decode;
mod document;
mod errors;
#[allow(unsafe_code)]
mod export;
#[allow(unsafe_code)]
mod foreign;
mod json;
mod push;
mod source;
mod text;

use pyo3::marker::Ungil;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

type Any<'py> = Bound<'py, PyAny>;

/// Copies `contents`, and raises `MemoryError` if they do not fit, where `PyBytes::new` would panic.
fn new_bytes<'py>(py: Python<'py>, contents: &[u8]) -> PyResult<Bound<'py, PyBytes>> {
    PyBytes::new_with(py, contents.len(), |bytes| {
        bytes.copy_from_slice(contents);
        Ok(())
    })
}

/// Releases the GIL only around large work, because taking it back can cost a whole switch interval (5 ms).
fn detach_if_large<T: Ungil>(py: Python<'_>, bytes: usize, work: impl Ungil + FnOnce() -> T) -> T {
    if bytes < routed_experts_core::LARGE_WORK { work() } else { py.detach(work) }
}

// No test runs on a free-threaded Python, so the module does not claim to be safe there.
#[pymodule(gil_used = true)]
mod _core {
    #[pymodule_export]
    use crate::analysis::{check, check_ids, compare, diff, expert_load};
    #[pymodule_export]
    use crate::args::{Layout, Options, checked_count};
    #[pymodule_export]
    use crate::arrays::{Logprobs, TokenIds, plain_token_ids};
    #[pymodule_export]
    use crate::batch::{BatchPlan, Geometry};
    #[pymodule_export]
    use crate::decode::{
        compose, decode, decode_ahead, decode_choice, decode_group, encode, fits_exactly, join, match_logprobs,
    };
    #[pymodule_export]
    use crate::document::Document;
    #[pymodule_export]
    use crate::errors::register_errors;
    #[pymodule_export]
    use crate::export::{OwnedBytes, Rows, release_pool};
    #[pymodule_export]
    use crate::json::loads;
    #[pymodule_export]
    use crate::push::BodyReader;
    #[pymodule_export]
    use crate::source::Source;
    #[pymodule_export]
    use crate::text::Text;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
