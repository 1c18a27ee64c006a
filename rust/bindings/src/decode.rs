//! Decoding and encoding.

use std::borrow::Cow;

use pyo3::prelude::*;
use pyo3::types::{PyList, PyString};
use routed_experts_core::decode::align::{self, Tokens};
use routed_experts_core::decode::length_checks::{self, CallerCounts, ReplyCounts};
use routed_experts_core::decode::{ahead, group};
use routed_experts_core::{DecodePlan, Error, ErrorKind, Routing, assemble, encode as encoding};

use crate::Any;
use crate::args::{Options, count};
use crate::batch::read_list;
use crate::detach_if_large;
use crate::errors::Result;
use crate::export::OwnedBytes;
use crate::source::Source;

type Dims = (usize, usize, usize);
/// The arguments of `Rows`.
type BufferArguments<'py> = (Bound<'py, OwnedBytes>, Dims, &'static str, usize, usize);

fn run<'py>(py: Python<'py>, plan: &DecodePlan<'_>, options: &Options) -> Result<BufferArguments<'py>> {
    buffer_arguments(py, detach_if_large(py, plan.size(), || assemble(plan, &options.0))?)
}

fn buffer_arguments(py: Python<'_>, routing: Routing) -> Result<BufferArguments<'_>> {
    let Routing { storage, shape, dtype, start, padding } = routing;
    Ok((Bound::new(py, OwnedBytes::read_only(storage))?, shape.dims(), dtype.name(), start, padding))
}

/// The caller's `(prompt_len, completion_len, start)`.
type CallerTuple<'py> = (Option<Any<'py>>, Option<Any<'py>>, Option<Any<'py>>);
/// The fields of [`ReplyCounts`], in their order.
type ReplyTuple<'py> = (i64, Option<Any<'py>>, Option<Any<'py>>, bool, bool, Option<(usize, usize)>);
/// A choice's prompt part, its completion part or whole routing, and what is known about its tokens.
type ChoiceTuple<'py> = (Option<Bound<'py, Source>>, Option<Bound<'py, Source>>, ReplyTuple<'py>, CallerTuple<'py>);

fn optional_count(value: &Option<Any<'_>>, name: &str) -> Result<Option<usize>> {
    value.as_ref().map(|value| count(value, name)).transpose()
}

fn caller_counts((prompt_len, completion_len, start): &CallerTuple<'_>) -> Result<CallerCounts> {
    Ok(CallerCounts {
        prompt_len: optional_count(prompt_len, "prompt_len")?,
        completion_len: optional_count(completion_len, "completion_len")?,
        start: optional_count(start, "start")?,
    })
}

fn reply_counts(stated: &ReplyTuple<'_>) -> Result<ReplyCounts> {
    let (index, prompt_len, completion_len, has_prompt_ids, may_sum_prompts, chunks) = stated.clone();
    let CallerCounts { prompt_len, completion_len, .. } = caller_counts(&(prompt_len, completion_len, None))?;
    Ok(ReplyCounts { index, prompt_len, completion_len, has_prompt_ids, may_sum_prompts, chunks })
}

fn tokens((prompt_len, completion_len, start): &(Any<'_>, Any<'_>, Option<Any<'_>>)) -> Result<Tokens> {
    let (prompt, completion) = (count(prompt_len, "prompt_len")?, count(completion_len, "completion_len")?);
    Ok(Tokens { prompt, completion, start: optional_count(start, "start")? })
}

fn inner(source: Option<&Source>) -> Option<&routed_experts_core::Source> {
    source.map(|source| &source.0)
}

#[pyfunction]
pub fn decode<'py>(py: Python<'py>, source: &Source, options: &Options) -> Result<BufferArguments<'py>> {
    run(py, &DecodePlan::as_sent(&source.0, &options.0), options)
}

#[pyfunction]
pub fn compose<'py>(
    py: Python<'py>,
    prompt: Option<&Source>,
    completion: Option<&Source>,
    lengths: (Any<'py>, Any<'py>, Option<Any<'py>>),
    options: &Options,
) -> Result<BufferArguments<'py>> {
    run(py, &length_checks::plan_parts(inner(prompt), inner(completion), tokens(&lengths)?, &options.0)?, options)
}

fn plan_choice<'a>(choice: &'a ChoiceTuple<'_>, options: &Options) -> Result<DecodePlan<'a>> {
    let (prompt, payload, stated, claims) = choice;
    let [prompt, payload] = [prompt, payload].map(|part| inner(part.as_ref().map(Bound::get)));
    Ok(length_checks::plan_choice(prompt, payload, reply_counts(stated)?, caller_counts(claims)?, &options.0)?)
}

#[pyfunction]
pub fn decode_choice<'py>(
    py: Python<'py>,
    choice: ChoiceTuple<'py>,
    options: &Options,
) -> Result<BufferArguments<'py>> {
    run(py, &plan_choice(&choice, options)?, options)
}

/// Returns the distinct parts of the choices' routing, and for each choice the indices of its own.
#[pyfunction]
pub fn decode_group<'py>(
    py: Python<'py>,
    choices: Vec<ChoiceTuple<'py>>,
    options: &Options,
) -> Result<(Vec<BufferArguments<'py>>, Vec<Vec<usize>>)> {
    let plans = choices.iter().map(|choice| plan_choice(choice, options)).collect::<Result<Vec<_>>>()?;
    let size = plans.iter().map(DecodePlan::size).max().unwrap_or(0);
    let group = detach_if_large(py, size, || group::assemble_group(&plans, &options.0))?;
    Ok((group.parts.into_iter().map(|part| buffer_arguments(py, part)).collect::<Result<_>>()?, group.parts_of))
}

#[pyfunction]
pub fn fits_exactly<'py>(source: &Source, lengths: (Any<'py>, Any<'py>, Option<Any<'py>>)) -> Result<bool> {
    Ok(length_checks::fits_exactly(&source.0, tokens(&lengths)?))
}

/// `named` and `completion` are int32. Returns the index of the completion's first value.
#[pyfunction]
pub fn match_logprobs<'py>(
    named: &[u8],
    completion: &[u8],
    lengths: (Option<Any<'py>>, Option<Any<'py>>),
    index: i64,
) -> Result<usize> {
    fn numbers(bytes: &[u8]) -> Cow<'_, [i32]> {
        // CPython aligns the contents of `bytes`, but does not promise to.
        bytemuck::try_cast_slice(bytes).map_or_else(|_| bytemuck::pod_collect_to_vec(bytes).into(), Cow::Borrowed)
    }
    let (prompt_len, completion_len) = lengths;
    let stated = reply_counts(&(index, prompt_len, completion_len, false, false, None))?;
    Ok(length_checks::match_logprobs(&numbers(named), &numbers(completion), stated)?)
}

/// Gives `None` for a source that is absent or faulty, and raises only for a limit. With `is_one_choice`, two sources
/// are the parts of the split form.
#[pyfunction]
pub fn decode_ahead(
    py: Python<'_>,
    sources: Vec<Option<Bound<'_, Source>>>,
    is_one_choice: bool,
    options: &Options,
) -> Result<Vec<Option<Source>>> {
    let present: Vec<_> = sources.iter().flatten().map(|source| &source.get().0).collect();
    let size = present.iter().map(|source| source.size()).sum();
    let results = detach_if_large(py, size, || match present[..] {
        [prompt, completion] if is_one_choice => match ahead::decode_together(&[prompt, completion], &options.0) {
            Ok(parts) => parts.map(Ok).into(),
            Err(error) => vec![Err(error); 2],
        },
        _ => ahead::decode_each(&present, &options.0),
    });
    let mut results = results.into_iter();
    let outcome = |source: &Option<_>| match source.as_ref().and_then(|_| results.next()) {
        Some(Ok(decoded)) => Ok(Some(Source(decoded))),
        Some(Err(error)) if matches!(error.kind, ErrorKind::Limit | ErrorKind::OutOfMemory) => Err(error.into()),
        _ => Ok(None),
    };
    sources.iter().map(outcome).collect()
}

#[pyfunction]
pub fn join<'py>(parts: &Bound<'_, PyList>, num_tokens: &Any<'py>, options: &Options) -> Result<BufferArguments<'py>> {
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
