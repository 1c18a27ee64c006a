//! Decodes a choice's payloads before its tokens are known, so that the body can be freed.

use std::sync::Arc;

use crate::wire::decoded::Decoded;
use crate::wire::decoded_text::{DecodedText, Run};
use crate::wire::source::Encoding;
use crate::{Filler, Options, Plan, Result, Source, assemble};

/// Gives sources that answer as `parts` do, from decoded ids alone.
///
/// The parts lie one after the other, with a row of zeros behind them. That is just what aligning them usually asks
/// for, and the result is then a view of this memory. Rows that `max_seq_len` rules out are left undecoded.
pub fn hold(parts: &[&Source], options: &Options) -> Result<Vec<Source>> {
    let Some(first) = parts.first() else { return Ok(Vec::new()) };
    let (row_ids, window) = (first.shape.row_ids(), options.max_seq_len.unwrap_or(usize::MAX));
    let row_bytes = row_ids * options.dtype.width();
    let max_bytes = options.max_bytes.saturating_add(row_bytes as u64);
    let options = Options { max_seq_len: None, max_bytes, ..options.clone() };

    let (mut plan, mut kept) = (Plan::new(first.shape, 0, &options), Vec::new());
    for part in parts {
        first.check_same_columns(part)?;
        // A part's rows lie at their own index or later, so none past the window can be asked for.
        kept.push(part.real_rows().min(window));
        plan.push(Some(part), 0..part.real_rows().min(window));
    }
    plan.push_filler(Some(Filler::Zeros));
    let ids = assemble(&plan, &options)?.storage;

    let (mut held, mut offset) = (Vec::new(), 0);
    for (&part, rows) in parts.iter().zip(kept) {
        let mut part = part.clone();
        if let Encoding::Base64 { prefix, header } = part.encoding {
            let decoded = Decoded {
                prefix,
                first_byte: header,
                wire: part.id_type,
                stored: options.dtype,
                count: rows * row_ids,
                highest: options.highest_id(),
                ids: ids.starting_at(offset),
            };
            let mut text = DecodedText::default();
            text.push(part.memory.size(), Run::Ids(decoded))?;
            part.memory = Arc::new(text);
        }
        held.push(part);
        offset += rows * row_bytes;
    }
    Ok(held)
}
