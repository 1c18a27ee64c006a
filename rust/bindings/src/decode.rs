//! Decoding and encoding.

use pyo3::prelude::*;
use pyo3::types::{PyList, PyString};
use routed_experts_core::decode::align::{self, Part, Tokens};
use routed_experts_core::{Error, Plan, Routing, assemble, encode as encoding};

use crate::args::{Any, Options, count};
use crate::batch::read_list;
use crate::detach_if_large;
use crate::errors::Result;
use crate::export::OwnedBytes;
use crate::source::Source;

type Dims = (usize, usize, usize);
/// The arguments of `Rows`.
type Decoded = (OwnedBytes, Dims, &'static str, usize, usize);

fn run(py: Python<'_>, plan: &Plan<'_>, options: &Options) -> Result<Decoded> {
    let Routing { storage, shape, dtype, start, padding } =
        detach_if_large(py, plan.size(), || assemble(plan, &options.0))?;
    Ok((OwnedBytes::read_only(storage), shape.dims(), dtype.name(), start, padding))
}

/// `(prompt_len, completion_len, start)`
type Lengths<'py> = (Any<'py>, Any<'py>, Option<Any<'py>>);

fn tokens((prompt, completion, start): &Lengths<'_>) -> Result<Tokens> {
    Ok(Tokens {
        prompt: count(prompt, "prompt_len")?,
        completion: count(completion, "completion_len")?,
        start: start.as_ref().map(|start| count(start, "start")).transpose()?,
    })
}

fn split<'a>(
    prompt: Option<&'a Source>,
    completion: Option<&'a Source>,
    tokens: Tokens,
    options: &Options,
) -> Result<Plan<'a>> {
    let part = |field, source: Option<&'a Source>| Part { field, source: source.map(|source| &source.0) };
    let completion = part("completion_routed_experts (a choice's routed_experts)", completion);
    Ok(align::split(part("prompt_routed_experts", prompt), completion, tokens, &options.0)?)
}

#[pyfunction]
pub fn decode(py: Python<'_>, source: &Source, options: &Options) -> Result<Decoded> {
    run(py, &Plan::as_sent(&source.0, &options.0), options)
}

#[pyfunction]
pub fn compose(
    py: Python<'_>,
    prompt: Option<&Source>,
    completion: Option<&Source>,
    lengths: Lengths<'_>,
    options: &Options,
) -> Result<Decoded> {
    run(py, &split(prompt, completion, tokens(&lengths)?, options)?, options)
}

/// Decodes the only payload of a reply, which is either whole or has lost its prompt part.
#[pyfunction]
pub fn decode_reply(py: Python<'_>, source: &Source, lengths: Lengths<'_>, options: &Options) -> Result<Decoded> {
    let tokens = tokens(&lengths)?;
    let plan = if align::is_completion_part(&source.0, tokens)? {
        split(None, Some(source), tokens, options)?
    } else {
        align::whole(&source.0, tokens, &options.0)?
    };
    run(py, &plan, options)
}

#[pyfunction]
pub fn join(parts: &Bound<'_, PyList>, num_tokens: &Any<'_>, options: &Options) -> Result<Decoded> {
    let sources = read_list(parts, |_, part| Ok(part.cast::<Source>().map_err(PyErr::from)?.clone().unbind()))?;
    let mut parts = Vec::new();
    parts.try_reserve_exact(sources.len()).map_err(Error::from)?;
    parts.extend(sources.iter().map(|source| &source.get().0));
    run(num_tokens.py(), &align::joined(&parts, count(num_tokens, "num_tokens")?, &options.0)?, options)
}

#[pyfunction]
pub fn encode<'py>(
    py: Python<'py>,
    source: &Source,
    form: &str,
    options: &Options,
) -> Result<(Bound<'py, PyString>, Dims, &'static str)> {
    let (form, layout) = (encoding::parse_form(form)?, options.0.layout.as_ref());
    let encoded = detach_if_large(py, source.0.size(), || encoding::encode(&source.0, form, layout))?;
    Ok((PyString::from_bytes(py, encoded.text.bytes())?, encoded.shape.dims(), encoded.id_type.name()))
}
