//! Checks row counts against token counts, and plans which rows make up the result.

use std::ops::Range;

use crate::{DecodePlan, Form, Options, Result, Shape, Source, fail};

/// What the caller knows about the tokens that a reply covers.
#[derive(Clone, Copy)]
pub struct Tokens {
    pub prompt: usize,
    pub completion: usize,
    /// The start that was requested.
    pub start: Option<usize>,
}

/// One part of the split form, which may be absent.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub field: &'a str,
    pub source: Option<&'a Source>,
}

impl Tokens {
    pub(super) fn total(self) -> usize {
        self.prompt + self.completion
    }

    /// How many tokens went through a forward pass: all but the last sampled one.
    pub(super) fn forwarded(self) -> usize {
        self.prompt + self.completion.saturating_sub(1)
    }

    fn start_for(self, source: Option<&Source>) -> Result<usize> {
        let start = self.start.or(source.and_then(|source| source.start)).unwrap_or(0);
        if start > self.forwarded() {
            fail!(
                Alignment { field: "start", expected: self.forwarded(), got: start },
                "start must be at most {} for {self}, got {start}",
                self.forwarded()
            );
        }
        Ok(start)
    }
}

impl std::fmt::Display for Tokens {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{} prompt and {} completion tokens", self.prompt, self.completion)
    }
}

/// Plans one array that covers prompt and completion.
pub fn whole<'a>(source: &'a Source, tokens: Tokens, options: &Options) -> Result<DecodePlan<'a>> {
    let start = tokens.start_for(Some(source))?;
    // Servers differ on whether the last prompt token has a row when nothing was sampled.
    let shortest = tokens.total().saturating_sub(1).max(start);
    let rows = locate(source, start, shortest..tokens.forwarded() + 1, tokens, options.allow_surplus)?;
    let mut plan = DecodePlan::new(source.shape, start, options);
    let needs_filler = start + rows.len() < tokens.total();
    plan.push(Some(source), rows);
    if needs_filler {
        plan.push_filler(options.pad);
    }
    Ok(plan)
}

/// Plans the split form: P prompt rows, then C - 1 completion rows.
pub fn split<'a>(prompt: Part<'a>, completion: Part<'a>, tokens: Tokens, options: &Options) -> Result<DecodePlan<'a>> {
    let start = tokens.start_for(prompt.source)?;
    let prompt_start = start.min(tokens.prompt);
    let (skipped, completion_rows) = (start - prompt_start, tokens.forwarded() - tokens.prompt);
    for (part, rows) in [(prompt, tokens.prompt - prompt_start), (completion, completion_rows)] {
        if part.source.is_none() && rows > 0 && !options.fill_missing {
            fail!(
                Missing { field: part.field, expected: rows, got: 0, remedy: "fill" },
                "{} is absent, but {tokens} need {rows} rows from it",
                part.field
            );
        }
    }
    let mut plan = DecodePlan::new(row_shape(prompt.source.or(completion.source), options)?, start, options);
    let prompt_rows = match prompt.source {
        Some(source) => locate(source, prompt_start, tokens.prompt..tokens.prompt + 1, tokens, false)?,
        None => prompt_start..tokens.prompt,
    };
    plan.push(prompt.source, prompt_rows);
    if tokens.completion != 1 {
        if let Some(source) = completion.source {
            prompt.source.map_or(Ok(()), |prompt| prompt.check_same_columns(source))?;
            check_completion(source, completion_rows, tokens, options).map_err(|error| match prompt.source {
                Some(_) => error,
                // Do not advise `allow_surplus`: with no prompt part, the extra rows may be the prompt's.
                None => error.remedy(None),
            })?;
        }
        plan.push(completion.source, skipped..completion_rows);
    }
    if tokens.completion > 0 {
        plan.push_filler(options.pad);
    }
    Ok(plan)
}

/// Whether a payload that came without a prompt part holds only the completion's rows, and not all rows.
pub fn is_completion_part(source: &Source, tokens: Tokens) -> Result<bool> {
    let (field, rows) = (&source.field, source.real_rows());
    if source.form != Form::Split {
        return Ok(source.form == Form::Lists && rows + 1 == tokens.completion);
    }
    // After a one-token prompt, all rows and a completion part with one extra row are equally many.
    if rows == tokens.forwarded() && tokens.prompt >= 2 {
        return Ok(false);
    }
    let (part_rows, start) = (tokens.forwarded() - tokens.prompt, tokens.start.unwrap_or(source.origin()));
    if rows > part_rows && start < tokens.prompt && start + rows >= tokens.forwarded() {
        fail!(
            Alignment { field: field, expected: part_rows, got: rows },
            "{field}: {rows} rows for {tokens}, without prompt_routed_experts, are ambiguous: they could begin \
             in the prompt, or be a completion part of {part_rows} rows with some to spare"
        );
    }
    Ok(true)
}

/// Plans consecutive parts, such as a trajectory's, as the routing of `num_tokens` tokens.
pub fn joined<'a>(parts: &[&'a Source], num_tokens: usize, options: &Options) -> Result<DecodePlan<'a>> {
    let held: usize = parts.iter().map(|part| part.real_rows()).sum();
    let needed = num_tokens.saturating_sub(1);
    let counts = format!("{num_tokens} tokens need {needed} or {num_tokens} rows, but {held} are held");
    if held > num_tokens && !options.allow_surplus {
        fail!(Alignment { field: "num_tokens", expected: needed, got: held, remedy: "max_seq_len" }, "{counts}");
    }
    if held < needed && !options.fill_missing {
        if parts.is_empty() {
            fail!(Missing { expected: needed, got: 0 }, "no routing was added: {counts}");
        }
        fail!(Alignment { field: "num_tokens", expected: needed, got: held, remedy: "fill" }, "{counts}");
    }
    let mut plan = DecodePlan::new(row_shape(parts.first().copied(), options)?, 0, options);
    plan.reserve(parts.len() + 1)?;
    let mut left = num_tokens;
    for part in parts {
        parts[0].check_same_columns(part)?;
        let rows = part.real_rows().min(left);
        plan.push(Some(part), 0..rows);
        left -= rows;
    }
    if left > 0 {
        plan.push(None, 0..left - 1);
        plan.push_filler(options.pad);
    }
    Ok(plan)
}

/// A shape with the result's layers and top_k.
fn row_shape(source: Option<&Source>, options: &Options) -> Result<Shape> {
    match (source, &options.layout) {
        (Some(source), _) => Ok(source.shape),
        (None, Some(layout)) => layout.empty_shape(),
        (None, None) => fail!(Missing { remedy: "layout" }, "there is no routing to take the shape from"),
    }
}

fn check_completion(source: &Source, expected: usize, tokens: Tokens, options: &Options) -> Result<()> {
    let (field, rows) = (&source.field, source.real_rows());
    if rows < expected || (rows > expected && !options.allow_surplus) {
        let remedy = (rows > expected).then_some("allow_surplus");
        fail!(
            Alignment { field: field, expected: expected, got: rows, remedy: remedy },
            "{field}: expected {expected} rows for {tokens}, got {rows}"
        );
    }
    if ![0, tokens.prompt].contains(&source.origin()) {
        fail!(
            Alignment { field: field, expected: tokens.prompt, got: source.origin() },
            "{field}: expected start {}, got {}",
            tokens.prompt,
            source.origin()
        );
    }
    Ok(())
}

/// Finds the rows of `source` that run from position `start` to one of `ends`.
///
/// A server may honour the requested start, or ignore it and send every row, even while it echoes the start in its
/// reply. Only the row count tells which, so it must fit exactly one of the two.
fn locate(
    source: &Source,
    start: usize,
    ends: Range<usize>,
    tokens: Tokens,
    allow_surplus: bool,
) -> Result<Range<usize>> {
    let (field, rows, last_end) = (&source.field, source.real_rows(), ends.end - 1);
    let claimed = source.start.unwrap_or(start);
    let is_local_array = source.form == Form::Array && source.start.is_some();
    let may_be_whole = claimed > 0 && !is_local_array;
    let fits = |origin: usize| ends.contains(&(origin + rows)) || (allow_surplus && origin + rows > last_end);
    let origin = match (fits(claimed), may_be_whole && fits(0)) {
        (true, false) => claimed,
        (false, true) => 0,
        (true, true) => fail!(
            Alignment { field: field, got: rows },
            "{field}: {rows} rows for {tokens} are ambiguous: they could begin at start {claimed}, \
             or be a whole reply from a server that ignored the start"
        ),
        (false, false) => {
            let expected = last_end.saturating_sub(claimed);
            let from = match claimed {
                0 => String::new(),
                _ if may_be_whole => format!(" from start {claimed}, or {last_end} for the whole reply"),
                _ => format!(" from start {claimed}"),
            };
            let remedy = match rows > expected {
                true if tokens.forwarded() == last_end && !may_be_whole => Some("allow_surplus"),
                // A start lies in the prompt, so it cannot explain more absent rows than the prompt has.
                false if start == 0 && source.start.is_none() && expected - rows <= tokens.prompt => Some("start"),
                _ => None,
            };
            fail!(
                Alignment { field: field, expected: expected, got: rows, remedy: remedy },
                "{field}: for {tokens}, expected {expected} rows{from}, got {rows}"
            )
        }
    };
    if origin > start {
        fail!(
            Alignment { field: field, expected: start, got: origin },
            "{field}: expected rows from position {start}, but they begin at {origin}"
        );
    }
    Ok(start - origin..rows.min(last_end - origin))
}
