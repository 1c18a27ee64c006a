//! Decides which token counts hold for a choice, and refuses rows or logprobs that would only fit by accident.
//!
//! [`align`](super::align) matches rows to the counts that it is given. The checks here know where those counts came
//! from: the reply, or the caller. They also remove any advice from an error that could lead to shifted rows.

use super::align::{self, Part, Tokens};
use crate::wire::json::UNNAMED;
use crate::{DecodePlan, Error, ErrorKind, Fact, Form, Options, Result, Source, error, fail};

/// The most extra rows that speculative decoding adds.
const MAX_SURPLUS: usize = 32;
/// SGLang's Kimi K3 chat leaves this many prompt tokens out of its count.
const MAX_UNCOUNTED: usize = 3;

/// What the caller says about the request.
#[derive(Clone, Copy, Default)]
pub struct CallerCounts {
    pub prompt_len: Option<usize>,
    pub completion_len: Option<usize>,
    pub start: Option<usize>,
}

/// What the reply says about one choice.
#[derive(Clone, Copy, Default)]
pub struct ReplyCounts {
    pub index: i64,
    pub prompt_len: Option<usize>,
    pub completion_len: Option<usize>,
    /// Whether the prompt's length comes from its token ids, and not from a count.
    pub has_prompt_ids: bool,
    /// Whether `prompt_len` is a `usage` that may sum the prompts of a batch.
    pub may_sum_prompts: bool,
    /// If several chunks of a stream had routing: how many, and the start of the first one's.
    pub chunks: Option<(usize, usize)>,
}

/// Plans a choice's routing. `prompt` is the prompt part of the split form, and `payload` the rest or the whole.
pub fn plan_choice<'a>(
    prompt: Option<&'a Source>,
    payload: Option<&'a Source>,
    mut reply: ReplyCounts,
    caller: CallerCounts,
    options: &Options,
) -> Result<DecodePlan<'a>> {
    // `usage` may sum a batch: trust it only if the rows must match it exactly.
    let is_exact = caller.start.unwrap_or(0) == 0 && !options.allow_surplus && !options.fill_missing;
    let is_unconfirmed = reply.may_sum_prompts && caller.prompt_len.is_none() && is_exact;
    reply.prompt_len = reply.prompt_len.filter(|_| is_unconfirmed || !reply.may_sum_prompts);
    let tokens = tokens_of(reply, caller)?;

    let plan = match (prompt, payload) {
        (None, Some(whole)) => plan_lone_payload(whole, reply, tokens, options),
        _ => {
            // The prompt part has the rows of a reply with one sampled token.
            prompt.map_or(Ok(()), |part| check_callers_prompt(part, reply, Tokens { completion: 1, ..tokens }))?;
            plan_parts(prompt, payload, tokens, options).map_err(|error| match (payload, reply.chunks) {
                (Some(part), Some((count, _))) if error.kind == ErrorKind::Alignment => scattered_rows(part, count),
                _ => error,
            })
        }
    };
    plan.map_err(|error| match error.kind {
        ErrorKind::Alignment if is_unconfirmed => {
            error.adding(". The reply may have summed the lengths of several prompts").remedy("prompt_len")
        }
        _ => error,
    })
}

/// Plans the split form, of which either part may be absent.
pub fn plan_parts<'a>(
    prompt: Option<&'a Source>,
    completion: Option<&'a Source>,
    tokens: Tokens,
    options: &Options,
) -> Result<DecodePlan<'a>> {
    let prompt = Part { field: "prompt_routed_experts", source: prompt };
    let completion = Part { field: "completion_routed_experts (a choice's routed_experts)", source: completion };
    align::split(prompt, completion, tokens, options)
}

fn tokens_of(reply: ReplyCounts, caller: CallerCounts) -> Result<Tokens> {
    let unknown = |what| error!(Alignment, "the reply does not say how many {what} choice {} has", reply.index);
    match (caller.prompt_len.or(reply.prompt_len), caller.completion_len.or(reply.completion_len)) {
        (Some(prompt), Some(completion)) => Ok(Tokens { prompt, completion, start: caller.start }),
        (None, Some(_)) => Err(unknown("prompt tokens").field("prompt_len").remedy("prompt_len")),
        (Some(_), None) => Err(unknown("completion tokens").field("completion_len").remedy("completion_len")),
        (None, None) => Err(unknown("tokens").remedy("lengths")),
    }
}

/// Plans a choice with one payload, which holds either all rows, or the completion's without its prompt part.
fn plan_lone_payload<'a>(
    source: &'a Source,
    reply: ReplyCounts,
    tokens: Tokens,
    options: &Options,
) -> Result<DecodePlan<'a>> {
    // If several chunks had routing, the last one is used, so it must repeat all the rows of the earlier ones.
    if let Some((count, first_start)) = reply.chunks
        && !(fits_exactly(source, tokens) && source.origin() == first_start)
    {
        return Err(scattered_rows(source, count));
    }
    check_callers_prompt(source, reply, tokens)?;
    check_callers_completion(source, reply, tokens, options)?;
    if options.allow_surplus {
        check_sglang_surplus(source, reply, tokens)?;
    }
    let plan = match align::is_completion_part(source, tokens)? {
        true => plan_parts(None, Some(source), tokens, options),
        false => align::whole(source, tokens, options),
    };
    plan.map_err(|error| match error.kind {
        ErrorKind::Alignment => check_sglang_surplus(source, reply, tokens)
            .err()
            .unwrap_or_else(|| with_likely_cause(error, source, reply, tokens)),
        _ => error,
    })
}

/// The position of row 0, if the server honoured the start.
fn origin(source: &Source, tokens: Tokens) -> usize {
    source.start.filter(|&start| start > 0).or(tokens.start).unwrap_or(0)
}

/// Whether the rows run to the last forward pass, from the start or from position 0, with none to spare.
pub fn fits_exactly(source: &Source, tokens: Tokens) -> bool {
    let (rows, ends) = (source.real_rows(), tokens.total().saturating_sub(1)..=tokens.forwarded());
    ends.contains(&rows) || ends.contains(&(origin(source, tokens) + rows))
}

/// The caller may overrule the reply's prompt length only if the rows confirm it.
fn check_callers_prompt(source: &Source, reply: ReplyCounts, tokens: Tokens) -> Result<()> {
    // Some proxies state 0 for a count that they do not know.
    let Some(own) = reply.prompt_len.filter(|&own| own != 0 && own != tokens.prompt) else { return Ok(()) };
    // With a start, both lengths can fit: one as the rows from the start, the other as a whole reply.
    let own_fits = tokens.completion > 0 && fits_exactly(source, Tokens { prompt: own, ..tokens });
    let may_be_understated = own < tokens.prompt && !reply.has_prompt_ids;
    if !fits_exactly(source, tokens) || (own_fits && !may_be_understated) {
        return Err(unconfirmed(source, "prompt", own, tokens.prompt));
    }
    Ok(())
}

/// A `completion_len` below the reply's own cuts the routing. That must not change where the rows seem to begin.
fn check_callers_completion(source: &Source, reply: ReplyCounts, tokens: Tokens, options: &Options) -> Result<()> {
    let Some(own) = reply.completion_len.filter(|&own| own > tokens.completion) else { return Ok(()) };
    let (origin, uncut) = (origin(source, tokens), Tokens { completion: own, ..tokens });
    let is_shifted = if fits_exactly(source, tokens) {
        origin > 0 && tokens.completion > 0 && fits_exactly(source, uncut)
    } else {
        options.allow_surplus && source.form != Form::Split && origin + source.real_rows() < uncut.forwarded()
    };
    if is_shifted { Err(unconfirmed(source, "completion", own, tokens.completion)) } else { Ok(()) }
}

fn unconfirmed(source: &Source, part: &str, stated: usize, claimed: usize) -> Error {
    error!(
        Alignment { field: &format!("{part}_len"), expected: stated, got: claimed },
        "the reply states {stated} {part} tokens, but {claimed} were given, \
         and the {} rows of {} do not confirm {claimed}",
        source.real_rows(),
        source.field
    )
}

/// SGLang's text states no shape. With too small a layout it reads as too many rows, all of them scrambled, which
/// `allow_surplus` must not accept.
fn check_sglang_surplus(source: &Source, reply: ReplyCounts, tokens: Tokens) -> Result<()> {
    // A caller may pass a shorter completion_len to cut the routing.
    let whole = Tokens { completion: tokens.completion.max(reply.completion_len.unwrap_or(0)), ..tokens }.forwarded();
    let (field, (rows, layers, top_k)) = (&source.field, source.shape.dims());
    // A count near the whole one may come from a server that ignored the start, which `align` checks.
    if source.form == Form::Sglang
        && let Some(expected) = whole.checked_sub(tokens.start.unwrap_or(0))
        && rows > expected + MAX_SURPLUS
        && !(whole..=whole + MAX_SURPLUS).contains(&rows)
    {
        fail!(
            Alignment { field: field, expected: expected, got: rows, remedy: "layout" },
            "{field}: expected {expected} rows, got {rows} when read as {layers} layers and top_k {top_k}. \
             Speculative decoding adds at most {MAX_SURPLUS}, so the layout or the token counts are wrong"
        );
    }
    Ok(())
}

/// Names the other causes of a wrong row count, where following the plain advice could shift or lose rows.
fn with_likely_cause(error: Error, source: &Source, reply: ReplyCounts, tokens: Tokens) -> Error {
    let Some((Some(remedy), Some(Fact::Number(expected)))) =
        error.facts().map(|facts| (facts.remedy, facts.expected.clone()))
    else {
        return error;
    };
    let (expected, (rows, layers, _)) = (expected as usize, source.shape.dims());
    let is_sglang = source.form == Form::Sglang;
    match remedy {
        "start" if rows + 1 == tokens.completion => error.adding(
            ". That is the completion's rows alone, as the decode server of a disaggregated deployment sends them \
             unless its router adds those of the prefill server",
        ),
        "allow_surplus" if is_sglang && rows > expected + MAX_UNCOUNTED && (rows * layers).is_multiple_of(expected) => {
            let layers = rows * layers / expected;
            error.adding(&format!(", which is exactly {expected} rows of {layers} layers")).remedy("layout")
        }
        "allow_surplus" if rows > expected + MAX_SURPLUS => {
            error.adding(", which is more than speculative decoding adds").remedy(None)
        }
        "allow_surplus" if !reply.has_prompt_ids => error.remedy("surplus_or_prompt_len"),
        _ => error,
    }
}

fn scattered_rows(source: &Source, chunks: usize) -> Error {
    error!(
        Alignment { field: &source.field, expected: 1, got: chunks },
        "{}: several chunks of the stream had routing ({chunks}), and the last one does not hold every row. \
         Rows from different chunks are not joined, because no server is known to send them so",
        source.field
    )
}

/// Finds the completion's entries in a list of logprobs, and returns the index of the first.
///
/// `named` is the token that each entry names, or [`UNNAMED`], and `completion` the sampled ids, if they are known.
pub fn match_logprobs(named: &[i32], completion: &[i32], reply: ReplyCounts) -> Result<usize> {
    let (field, index, got) = ("logprobs", reply.index, named.len());
    let Some(count) = reply.completion_len else {
        fail!(
            Alignment { field: field },
            "{field}: the reply does not say how many tokens choice {index} has. Request return_token_ids"
        );
    };
    // With `echo`, the prompt's entries come first.
    let skipped = if got == count { Some(0) } else { reply.prompt_len.filter(|prompt| prompt + count == got) };
    let Some(skipped) = skipped else {
        fail!(
            Alignment { field: field, expected: count, got: got },
            "{field}: expected one for each of the {count} tokens of choice {index}, got {got}"
        );
    };
    let named = &named[skipped..];
    let is_other = |(&named, &sampled): (&i32, &i32)| (named != sampled) & (named != UNNAMED);
    // A fold has no early exit, so it compiles to vector code.
    if named.iter().zip(completion).fold(false, |found, pair| found | is_other(pair)) {
        let token = named.iter().zip(completion).take_while(|&pair| !is_other(pair)).count();
        let (expected, got) = (completion[token], named[token]);
        let error = error!(
            Alignment { field: field, expected: expected, got: got },
            "{field}: token {token} of choice {index}'s completion is {expected}, but its entry is for token {got}"
        );
        return Err(if let Some(prompt) = reply.prompt_len { error.position(prompt + token) } else { error });
    }
    Ok(skipped)
}
