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
mod fallible;
#[allow(unsafe_code)]
mod foreign;
mod json;
#[allow(unsafe_code)]
mod objects;
mod push;
#[allow(unsafe_code)]
mod reserve;
mod source;
mod text;

use pyo3::marker::Ungil;
use pyo3::prelude::*;

/// Releases the GIL around large work only: getting it back can take a whole switch interval.
fn detach_if_large<T: Ungil>(py: Python<'_>, bytes: usize, work: impl Ungil + FnOnce() -> T) -> T {
    if bytes < routed_experts_core::LARGE_WORK { work() } else { py.detach(work) }
}

// No test runs on a free-threaded Python, so the module does not claim to be safe there.
#[pymodule(gil_used = true)]
mod _core {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::analysis::{check, check_ids, compare, diff, expert_load};
    #[pymodule_export]
    use crate::args::{Layout, Options, checked_count};
    #[pymodule_export]
    use crate::arrays::{Logprobs, TokenIds, plain_token_ids};
    #[pymodule_export]
    use crate::batch::{BatchPlan, Geometry};
    #[pymodule_export]
    use crate::decode::{compose, decode, decode_choice, encode, fits_exactly, hold, join, match_logprobs};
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

    /// PyO3 would make this class when it meets its first error, and aborts if that error is a lack of memory.
    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.py().get_type::<pyo3::panic::PanicException>();
        Ok(())
    }
}
