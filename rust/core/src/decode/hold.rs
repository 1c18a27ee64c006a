//! Decodes a choice's payloads before its token counts are known, so that the body can be freed.

use std::sync::Arc;

use crate::wire::decoded::DecodedIds;
use crate::wire::decoded_text::{DecodedText, Segment};
use crate::wire::source::Encoding;
use crate::{DecodePlan, Filler, Options, Result, Source, assemble};

/// Decodes `parts`, and returns equivalent sources that read from the decoded ids instead of the text.
///
/// The parts are stored one after the other, followed by a row of zeros. That is usually exactly what alignment asks
/// for later, and its result is then a view of this memory. Rows past `max_seq_len` are not decoded.
pub fn hold(parts: &[&Source], options: &Options) -> Result<Vec<Source>> {
    let Some(first) = parts.first() else { return Ok(Vec::new()) };
    let (row_ids, window) = (first.shape.row_ids(), options.max_seq_len.unwrap_or(usize::MAX));
    let row_bytes = row_ids * options.dtype.width();
    let max_bytes = options.max_bytes.saturating_add(row_bytes as u64);
    let options = Options { max_seq_len: None, max_bytes, ..options.clone() };

    let (mut plan, mut kept) = (DecodePlan::new(first.shape, 0, &options), Vec::new());
    for part in parts {
        first.check_same_columns(part)?;
        // Row `i` is at position `i` or later, whatever the start, so rows from `max_seq_len` on are never needed.
        kept.push(part.real_rows().min(window));
        plan.push(Some(part), 0..part.real_rows().min(window));
    }
    plan.push_filler(Some(Filler::Zeros));
    let ids = assemble(&plan, &options)?.storage;

    let (mut held, mut offset) = (Vec::new(), 0);
    for (&part, rows) in parts.iter().zip(kept) {
        let mut part = part.clone();
        if let Encoding::Base64 { prefix, header } = part.encoding {
            let decoded = DecodedIds {
                prefix,
                first_byte: header,
                wire: part.id_type,
                stored: options.dtype,
                count: rows * row_ids,
                highest: options.highest_id(),
                ids: ids.starting_at(offset),
            };
            let mut text = DecodedText::default();
            text.push(part.memory.size(), Segment::Ids(decoded))?;
            part.memory = Arc::new(text);
        }
        held.push(part);
        offset += rows * row_bytes;
    }
    Ok(held)
}
