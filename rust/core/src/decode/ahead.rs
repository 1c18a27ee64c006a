//! Decodes payloads ahead of knowing their token counts, so that the body or the caller's array can be let go.
//!
//! Each function returns sources that are equivalent to the given ones, but read from the decoded ids. The ids are
//! followed by a row of zeros. That is usually just what alignment asks for later, and its result is then a view.

use std::convert::Infallible;
use std::sync::Arc;

use super::assemble::assemble_part;
use super::prefix::{CommonPrefix, EarlierChoice, EarlierChoices, first_difference};
use super::read::BlockReader;
use crate::model::fallible::filled_vec;
use crate::runtime::threads::Workers;
use crate::wire::base64::BLOCK_BYTES;
use crate::wire::chain::ViewChain;
use crate::wire::decoded::DecodedIds;
use crate::wire::decoded_text::{DecodedText, Segment};
use crate::wire::source::Encoding;
use crate::{DecodePlan, Filler, IdType, Options, Result, Source};

/// Decodes the two parts of one choice's split form into one allocation.
pub fn decode_together(parts: &[&Source; 2], options: &Options) -> Result<[Source; 2]> {
    let [prompt, completion] = *parts;
    prompt.check_same_columns(completion)?;
    let mut plan = DecodePlan::uncut(prompt.shape, 0);
    for part in parts {
        plan.push(Some(part), 0..wanted_rows(part, options));
    }
    prompt.shape.check_row_size()?;
    plan.check(options)?;
    plan.push_filler(Some(Filler::Zeros));
    let ids = assemble_part(&plan, options)?.storage;
    let chain_from = |offset| ViewChain::default().followed_by(ids.starting_at(offset));
    let prompt_bytes = wanted_rows(prompt, options) * row_bytes(prompt, options);
    Ok([backed_by(prompt, chain_from(0), options)?, backed_by(completion, chain_from(prompt_bytes), options)?])
}

/// Decodes the payloads of a reply's choices. The first rows that one has in common with an earlier one are neither
/// decoded nor stored again. A payload that fails does not affect the others.
pub fn decode_each(sources: &[&Source], options: &Options) -> Vec<Result<Source>> {
    let (mut earlier, equal_to_first) = (EarlierChoices::default(), compare_with_first(sources, options));
    let decode = |(index, &source): (usize, &&Source)| {
        let (row_bytes, rows) = (row_bytes(source, options), wanted_rows(source, options));
        let mut common = earlier.compare(row_bytes);
        if let Some(common) = common.as_mut().filter(|common| common.is_led_by(sources[0])) {
            skip_equal_rows(common, equal_to_first[index]);
        }
        let result = decode_after(source, common, options)?;
        if index + 1 < sources.len() {
            let ids = result.decoded().expect("it has just been decoded").ids.clone();
            earlier.push(EarlierChoice { ids, row_bytes, len: rows * row_bytes, source: Some(source.clone()) });
        }
        Ok(result)
    };
    sources.iter().enumerate().map(decode).collect()
}

/// For each source, how many of its first rows have the same text as the first source's. In a group this is most of
/// the work, so it is done for all choices at once, with threads.
fn compare_with_first(sources: &[&Source], options: &Options) -> Vec<usize> {
    let mut equal_rows = vec![0; sources.len()];
    let size = sources.iter().skip(1).map(|source| source.size()).sum();
    let tasks = sources.iter().zip(&mut equal_rows).skip(1);
    let Ok(()) = Workers::new(options.threads, size).run(tasks, |(source, rows)| {
        *rows = end_of_equal_text(source, sources[0], 0, options).unwrap_or(0);
        Ok::<_, Infallible>(())
    });
    equal_rows
}

/// The leader's text has been decoded and checked, so text that equals it is valid, and holds the same ids.
fn skip_equal_rows(common: &mut CommonPrefix, end_row: usize) {
    common.skip_to(end_row * common.row_bytes, &common.leader().ids.clone());
}

fn decode_after(source: &Source, mut common: Option<CommonPrefix>, options: &Options) -> Result<Source> {
    let (rows, row_ids) = (wanted_rows(source, options), source.shape.row_ids());
    let mut whole = DecodePlan::uncut(source.shape, 0);
    whole.push(Some(source), 0..rows);
    source.shape.check_row_size()?;
    whole.check(options)?;

    let reader = BlockReader::new(source, options.layout.as_ref())?;
    // Text that came in pieces has been decoded, and compared, as it arrived.
    let arrived = reader.checked_ids(options.dtype, rows * row_ids);
    if let Some(common) = &mut common {
        if let Some(ids) = arrived {
            common.skip_to(ids.last_start().min(rows * common.row_bytes), ids);
        }
        compare_rows(&reader, rows, common, options)?;
    }
    let (shared, shared_bytes) = common.map_or_else(Default::default, |common| (common.ids(), common.len));
    if arrived.is_some_and(|ids| ids.prefix_address(shared_bytes) == shared.prefix_address(shared_bytes)) {
        return Ok(source.clone());
    }

    let shared_rows = shared_bytes / row_bytes(source, options);
    let mut rest = DecodePlan::uncut(source.shape, shared_rows);
    rest.push(Some(source), shared_rows..rows);
    rest.push_filler(Some(Filler::Zeros));
    let own = assemble_part(&rest, options)?.storage;
    source.mark_decoded(0..rows * row_ids);
    backed_by(source, shared.followed_by(own), options)
}

/// Extends `common` over the first `rows` rows of a source, as far as they match.
fn compare_rows(reader: &BlockReader<'_>, rows: usize, common: &mut CommonPrefix, options: &Options) -> Result<()> {
    let (row_bytes, row_ids) = (common.row_bytes, reader.source.shape.row_ids());
    let block_rows = (BLOCK_BYTES / row_bytes).clamp(1, rows.max(1));
    let mut scratch = filled_vec(0i16, block_rows * row_ids)?;
    loop {
        // Equal text is the fast proof. Where it ends, the ids tell if another earlier choice matches any further.
        if let Some(leader) = &common.leader().source
            && let Some(end_row) = end_of_equal_text(reader.source, leader, common.len / row_bytes, options)
        {
            skip_equal_rows(common, end_row);
        }
        let first = common.len / row_bytes;
        let count = block_rows.min(rows - first);
        let block = &mut bytemuck::cast_slice_mut::<_, u8>(&mut scratch)[..count * row_bytes];
        match options.dtype {
            IdType::U8 => reader.read(first * row_ids, block)?,
            _ => reader.read::<i16>(first * row_ids, bytemuck::cast_slice_mut(block))?,
        }
        if count == 0 || common.extend(block) < block.len() {
            return Ok(());
        }
    }
}

/// The row up to which two sources have the same text, given that they agree before `first_row`. `None` if they cannot
/// be compared as text.
fn end_of_equal_text(a: &Source, b: &Source, first_row: usize, options: &Options) -> Option<usize> {
    let Encoding::Base64 { prefix, header } = a.encoding else { return None };
    let format = |source: &Source| (source.encoding, source.id_type, source.shape.layers(), source.shape.top_k());
    if format(a) != format(b) {
        return None;
    }
    let rows = wanted_rows(a, options).min(wanted_rows(b, options));
    let wire_row_bytes = a.shape.row_ids() * a.id_type.width();
    let char_of = |row: usize| (header + row * wire_row_bytes) / 3 * 4;
    let (a, b) = (&a.memory.stable()?[prefix..], &b.memory.stable()?[prefix..]);
    // The last group of a text may hold padding, which is not valid at the same offset of a longer text.
    let (start, end) = (char_of(first_row), char_of(rows).min(a.len().min(b.len()).checked_sub(4)?));
    let equal_end = first_difference(a.get(start..end)?, b.get(start..end)?).map_or(end, |offset| start + offset);
    Some((equal_end / 4 * 3).checked_sub(header)? / wire_row_bytes)
}

/// Row `i` is at position `i` or later, whatever the start, so rows from `max_seq_len` on are never needed.
fn wanted_rows(source: &Source, options: &Options) -> usize {
    source.real_rows().min(options.max_seq_len.unwrap_or(usize::MAX))
}

fn row_bytes(source: &Source, options: &Options) -> usize {
    source.shape.row_ids() * options.dtype.width()
}

/// The source again, with `ids` in place of its memory.
fn backed_by(source: &Source, ids: ViewChain, options: &Options) -> Result<Source> {
    let (prefix, first_byte) = source.encoding.offsets();
    let (wire, stored, highest) = (source.id_type, options.dtype, options.highest_id());
    let count = wanted_rows(source, options) * source.shape.row_ids();
    let decoded = DecodedIds { prefix, first_byte, wire, stored, count, highest, ids };
    let mut source = source.clone();
    source.memory = match source.encoding {
        Encoding::Raw => Arc::new(decoded),
        Encoding::Base64 { .. } => {
            let mut text = DecodedText::default();
            text.push(source.memory.size(), Segment::Ids(decoded))?;
            Arc::new(text)
        }
    };
    Ok(source)
}
