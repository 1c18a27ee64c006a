//! Python arguments as core values.

use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyInt, PyString, PyTuple};
use routed_experts_core::{self as core, Filler, IdType, error, fail};

use crate::Any;
use crate::errors::Result;

/// Far above any sequence, and low enough that sums of positions cannot overflow.
const MAX_COUNT: i64 = 1 << 48;

/// Any integer but a bool, clamped to 64 bits. `None` if `value` is something else.
pub fn integer(value: &Any<'_>) -> Option<i64> {
    if !value.is_exact_instance_of::<PyInt>() && is_bool(value) {
        return None;
    }
    match value.extract::<i64>() {
        Ok(integer) => Some(integer),
        Err(error) if error.is_instance_of::<PyOverflowError>(value.py()) => {
            value.lt(0).ok().map(|negative| if negative { i64::MIN } else { i64::MAX })
        }
        Err(_) => None,
    }
}

/// numpy before 2.0 lets its bools pass for 0 and 1, which would read a mask as a list of numbers.
fn is_bool(value: &Any<'_>) -> bool {
    value.is_instance_of::<PyBool>() || value.get_type().name().is_ok_and(|name| name == "bool_")
}

pub fn type_name(value: &Any<'_>) -> String {
    value.get_type().name().map_or_else(|_| "an object".to_owned(), |name| name.to_string())
}

fn integer_argument(value: &Any<'_>, name: &str) -> PyResult<i64> {
    integer(value).ok_or_else(|| PyTypeError::new_err(format!("{name} must be an integer, got {}", type_name(value))))
}

/// An upper bound on positions, such as `max_seq_len`. Nothing is added to it, so it may be of any size.
fn bound(value: &Any<'_>, name: &str) -> Result<usize> {
    match integer_argument(value, name)? {
        negative @ ..0 => {
            fail!(Alignment { field: name, got: negative }, "{name} must not be negative, got {negative}")
        }
        bound => Ok(bound as usize),
    }
}

/// A token count or a position.
pub fn count(value: &Any<'_>, name: &str) -> Result<usize> {
    let count = bound(value, name)?;
    if count > MAX_COUNT as usize {
        fail!(Limit { field: name, expected: MAX_COUNT, got: count }, "{name} must be at most {MAX_COUNT}");
    }
    Ok(count)
}

#[pyfunction(name = "count")]
pub fn checked_count(value: &Any<'_>, name: &str) -> Result<usize> {
    count(value, name)
}

/// A count that a payload states. A bad one is a format error, since it is the payload's fault and not the caller's.
pub fn stated_count(value: &Any<'_>, name: &str) -> core::Result<usize> {
    match integer(value) {
        Some(count @ 0..=MAX_COUNT) => Ok(count as usize),
        Some(other) => fail!(Format, "{name} must be between 0 and {MAX_COUNT}, got {other}"),
        None => fail!(Format, "{name} must be an integer, got {}", type_name(value)),
    }
}

fn setting(value: &Any<'_>, name: &str, least: i64) -> Result<usize> {
    match integer_argument(value, name)? {
        setting if setting >= least => Ok(setting as usize),
        other => fail!(Usage { field: name, got: other }, "{name} must be at least {least}, got {other}"),
    }
}

/// The checked form of a `MoeLayout`, which keeps one so that no call has to check it again.
#[pyclass(frozen, module = "routed_experts._core")]
pub struct Layout(core::Layout);

#[pymethods]
impl Layout {
    #[new]
    fn new(layers: &Any<'_>, top_k: &Any<'_>, num_experts: &Any<'_>, dense: &Any<'_>, hash: &Any<'_>) -> Result<Self> {
        let numbers = |layers: &Any<'_>, name| -> Result<Vec<_>> {
            layers.try_iter()?.map(|layer| setting(&layer?, name, 0)).collect()
        };
        Ok(Self(core::Layout::new(
            setting(layers, "layers", 1)?,
            setting(top_k, "top_k", 1)?,
            setting(num_experts, "num_experts", 1)?,
            &numbers(dense, "dense_layers")?,
            &numbers(hash, "hash_layers")?,
        )?))
    }
}

/// Reads a `MoeLayout`, or any object with the same attributes.
pub fn layout(layout: &Any<'_>) -> Result<core::Layout> {
    let py = layout.py();
    if let Ok(checked) = layout.getattr(intern!(py, "_checked"))
        && let Ok(checked) = checked.cast::<Layout>()
    {
        return Ok(checked.get().0.clone());
    }
    let field = |name| {
        layout.getattr(name).map_err(|_| {
            let got = type_name(layout);
            PyTypeError::new_err(format!("layout must be a MoeLayout, got {got}. See MoeLayout.from_config"))
        })
    };
    let hash = layout.getattr("hash_layers").unwrap_or_else(|_| PyTuple::empty(py).into_any());
    Ok(Layout::new(&field("layers")?, &field("top_k")?, &field("num_experts")?, &field("dense_layers")?, &hash)?.0)
}

/// A name, or anything else that numpy takes as a dtype.
pub fn dtype(value: &Any<'_>, allowed: &[IdType]) -> Result<IdType> {
    let name = match value.cast::<PyString>() {
        Ok(name) => name.to_string_lossy().into_owned(),
        Err(_) => {
            // numpy works out a dtype's name in Python code, which must not run from here. `str` is written in C.
            let descr = value.py().import("numpy")?.call_method1("dtype", (value,))?.getattr("str")?.to_string();
            IdType::ALL.iter().find(|id_type| id_type.descr() == descr).map_or(descr, |id_type| id_type.name().into())
        }
    };
    Ok(IdType::parse(name.as_bytes(), allowed).map_err(|error| error!(Usage { field: "dtype" }, "{error}"))?)
}

/// The keyword options of every decoding function.
#[pyclass(frozen, module = "routed_experts._core")]
pub struct Options(pub core::Options);

#[pymethods]
impl Options {
    /// `read_with` is the options that the reply was read with. They supply whatever is not given here, and the smaller
    /// `max_seq_len` of the two applies.
    #[new]
    #[pyo3(signature = (
        *, max_seq_len=None, pad=Some("zeros"), on_missing="raise", allow_surplus=false, layout=None, dtype=None,
        threads=None, max_bytes=None, read_with=None
    ))]
    #[expect(clippy::too_many_arguments, reason = "one for each Python keyword")]
    fn new(
        max_seq_len: Option<&Any<'_>>,
        pad: Option<&str>,
        on_missing: &str,
        allow_surplus: bool,
        layout: Option<&Any<'_>>,
        dtype: Option<&Any<'_>>,
        threads: Option<&Any<'_>>,
        max_bytes: Option<&Any<'_>>,
        read_with: Option<&Self>,
    ) -> Result<Self> {
        let default = read_with.map_or_else(core::Options::default, |options| options.0.clone());
        let layout = layout.map(self::layout).transpose()?.or(default.layout);
        let max_seq_len = max_seq_len.map(|value| bound(value, "max_seq_len")).transpose()?;
        Ok(Self(core::Options {
            max_seq_len: max_seq_len.into_iter().chain(default.max_seq_len).min(),
            pad: pad.map(|name| Filler::parse(name, layout.as_ref())).transpose()?,
            fill_missing: match on_missing {
                "raise" => false,
                "fill" => true,
                other => fail!(Usage { field: "on_missing" }, "on_missing must be 'raise' or 'fill', got '{other}'"),
            },
            allow_surplus,
            layout,
            dtype: dtype.map_or(Ok(default.dtype), |value| self::dtype(value, IdType::STORED))?,
            threads: threads.map(|value| setting(value, "threads", 1)).transpose()?.or(default.threads),
            max_bytes: max_bytes
                .map_or(Ok(default.max_bytes), |value| setting(value, "max_bytes", 0).map(|n| n as u64))?,
        }))
    }

    #[getter]
    fn max_seq_len(&self) -> Option<usize> {
        self.0.max_seq_len
    }

    #[getter]
    fn fills_missing(&self) -> bool {
        self.0.fill_missing
    }

    #[getter]
    fn has_layout(&self) -> bool {
        self.0.layout.is_some()
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.dtype.name()
    }
}
