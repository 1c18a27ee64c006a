//! Decodes one routing text as it arrives, and stores it in the smallest form that loses nothing.
//!
//! - If the id type is known, ids go straight to their final type.
//! - If it is not, or from the first id that is out of range, the decoded bytes are stored unchanged.
//! - From the first character that is not base64, the text itself is stored, so that an error can name it.
//! - The first rows are not stored if an earlier text of the reply began with the same.
//! - Text past `max_seq_len` rows is counted and dropped.

use super::Context;
use super::conversion::{Conversion, Types};
use crate::arch::STEP_IDS;
use crate::decode::prefix::{EarlierChoice, EarlierChoices};
use crate::decode::read::kernel_start;
use crate::model::fallible::try_extend;
use crate::wire::base64::encoded_len;
use crate::wire::declared::DeclaredShape;
use crate::wire::decoded_text::{DecodedText, Segment};
use crate::{IdType, Memory, Options, Result, Shape, fail};

/// Characters to wait for before decoding: enough for any header and for the ids before the first step.
const OPENING: usize = 4096;
/// The widest id type that a server sends without saying so first.
const WIDEST: IdType = IdType::I32;

enum Stage {
    /// Waiting for the first [`OPENING`] characters.
    Opening,
    /// Decoding since character `start`. The first id is at offset `first_byte` of the decoded bytes.
    Decoding { conversion: Box<Conversion>, start: usize, first_byte: usize, row_ids: Option<usize> },
    /// The text is not base64, so it is stored as it is.
    Damaged,
}

pub struct StreamingDecoder {
    /// `Some` if the text is the `data` of a payload object, with the shape that the object declared before it, if any.
    object: Option<Option<DeclaredShape>>,
    chars_hint: Option<usize>,
    text: DecodedText,
    stage: Stage,
    /// Set once [`Self::push_unsearched`] has met something that is not base64, such as an escape.
    needs_search: bool,
    /// Characters that are not yet part of `text`, and not decoded. While decoding they are less than
    /// a block, so they decode whole or not at all.
    pending: Vec<u8>,
    /// Characters before `pending`.
    taken: usize,
    prefix: usize,
    /// The size of a stored row, which is the unit in which texts are compared. Any unit will do if that is unknown.
    row_bytes: usize,
    /// How many characters can hold rows within `max_seq_len`.
    wanted: usize,
    /// How many characters `max_bytes` allows.
    allowed: usize,
    /// How many characters came after the wanted ones, and the last two of them, which may be base64 padding.
    dropped: (usize, [u8; 2]),
}

impl StreamingDecoder {
    pub fn new(object: Option<Option<DeclaredShape>>, chars_hint: Option<usize>) -> Self {
        Self {
            object,
            chars_hint,
            text: DecodedText::default(),
            stage: Stage::Opening,
            needs_search: false,
            pending: Vec::new(),
            taken: 0,
            prefix: 0,
            row_bytes: STEP_IDS,
            wanted: usize::MAX,
            allowed: usize::MAX,
            dropped: (0, [0; 2]),
        }
    }

    pub fn push(&mut self, mut chars: &[u8], context: &Context) -> Result<()> {
        let options = &context.options;
        if matches!(self.stage, Stage::Opening) {
            let (opening, rest) = chars.split_at(chars.len().min(OPENING - self.pending.len()));
            try_extend(&mut self.pending, opening)?;
            if rest.is_empty() {
                return Ok(());
            }
            self.begin(context)?;
            chars = rest;
        }
        let held = self.taken + self.pending.len();
        let (chars, dropped) = chars.split_at(chars.len().min(self.wanted - held));
        if held + chars.len() > self.allowed {
            let max_bytes = options.max_bytes;
            fail!(
                Limit { field: "max_bytes", expected: max_bytes },
                "the routing so far, {} characters of it, decodes to more than max_bytes={max_bytes}",
                held + chars.len()
            );
        }
        let (count, last) = &mut self.dropped;
        *count += dropped.len();
        dropped[dropped.len().saturating_sub(2)..].iter().for_each(|&char| *last = [last[1], char]);
        self.decode(chars, options)
    }

    /// Decodes as much of `piece` as it can, without first searching it for the text's end, and returns how many
    /// characters that was. What decodes as base64 holds no quote or backslash, so this saves a pass over it.
    pub fn push_unsearched(&mut self, piece: &[u8], options: &Options) -> Result<usize> {
        let (Stage::Decoding { conversion, .. }, false) = (&mut self.stage, self.needs_search) else { return Ok(0) };
        let (step, held) = (conversion.step_chars(), self.pending.len());
        let room = (held + piece.len()).min(self.wanted.min(self.allowed).saturating_sub(self.taken));
        let chars = (room / step).min(conversion.spare_steps()) * step;
        if chars < held + step {
            return Ok(0);
        }
        let (lacking, mut used) = (held.next_multiple_of(step) - held, 0);
        try_extend(&mut self.pending, &piece[..lacking])?;
        if conversion.decode_steps(&self.pending, options.threads)? == held + lacking {
            used = lacking + conversion.decode_steps(&piece[lacking..chars - held], options.threads)?;
            self.taken += held + used;
            self.pending.clear();
        } else {
            self.pending.truncate(held);
        }
        // Text with escapes would fail this way again and again.
        self.needs_search = held + used < chars;
        Ok(used)
    }

    /// Also adds the ids to `earlier`, for the reply's later texts to be compared with.
    pub fn finish(mut self, earlier: &mut EarlierChoices) -> Result<DecodedText> {
        if let Stage::Decoding { conversion, .. } = &mut self.stage {
            // If these ids are invalid they are left out, and reading them from the text later raises the error.
            conversion.decode_edge(&self.pending, 0)?;
        }
        self.end_decoding()?;
        self.text.push(self.pending.len(), Segment::Text(self.pending))?;
        self.text.push(self.dropped.0, Segment::Dropped { last: self.dropped.1 })?;
        if let Some(decoded) = self.text.decoded_at(0) {
            let (row_bytes, size) = (self.row_bytes, decoded.count * decoded.stored.width());
            earlier.push(EarlierChoice {
                ids: decoded.ids.clone(),
                row_bytes,
                len: size - size % row_bytes,
                source: None,
            });
        }
        Ok(self.text)
    }

    /// Reads the header in the first characters, and decides how to decode, and how much.
    fn begin(&mut self, Context { options, earlier, .. }: &Context) -> Result<()> {
        let declared = self.object.unwrap_or_else(|| DeclaredShape::from_text(&self.pending));
        let has_unread_header = self.object.is_none() && declared.is_none() && DeclaredShape::has_magic(&self.pending);
        let by_layout = options.layout.as_ref().filter(|_| !has_unread_header).map(|layout| layout.empty_shape());
        let row_ids = declared.map(|declared| declared.shape).or(by_layout.transpose()?).map(Shape::row_ids);
        let is_sglang = self.object.is_none() && row_ids.is_some();
        let wire = declared.map(|declared| declared.id_type).or(is_sglang.then_some(IdType::I32));
        let (prefix, header) = declared.map_or((0, 0), |declared| (declared.prefix, declared.header));

        // Row `i` is at position `i` or later, whatever the start, so rows from `max_seq_len` on are never needed.
        let chars_for = |ids: usize| {
            let bytes = ids.saturating_mul(wire.unwrap_or(WIDEST).width()).min(usize::MAX / 2);
            prefix + encoded_len(header + bytes) + OPENING
        };
        let reachable = options.max_seq_len.zip(row_ids).map(|(rows, ids)| rows.saturating_mul(ids));
        let allowed = usize::try_from(options.max_bytes / options.dtype.width() as u64).unwrap_or(usize::MAX);
        (self.prefix, self.wanted, self.allowed) =
            (prefix, reachable.map_or(usize::MAX, chars_for), chars_for(allowed));

        let highest = options.highest_id();
        let types = wire.map_or(Types::BYTES, |wire| Types { wire, stored: options.dtype, highest });
        let row_ids = row_ids.filter(|_| wire.is_some());
        let chars = declared
            .map(DeclaredShape::chars)
            .or(self.chars_hint)
            .map(|chars| chars.min(self.wanted).min(self.allowed));
        let expected = chars.map(|chars| chars / 4 * 3 / types.wire.width() + row_ids.unwrap_or(0));
        self.row_bytes = row_ids.map_or(self.row_bytes, |ids| ids * types.stored.width());
        let mut conversion = Conversion::new(types, expected, earlier.compare(self.row_bytes))?;

        let offset_of = |id: usize| header + id * types.wire.width();
        let edge = prefix + offset_of(kernel_start(0, types.stored, offset_of)) / 3 * 4;
        let is_valid =
            !self.pending[..edge].ends_with(b"=") && conversion.decode_edge(&self.pending[prefix..edge], header)?;
        self.taken = if is_valid { edge } else { prefix };
        self.text.push(self.taken, Segment::Text(self.pending.drain(..self.taken).collect()))?;
        if is_valid {
            self.stage = Stage::Decoding { conversion: conversion.into(), start: edge, first_byte: header, row_ids };
        } else {
            self.store_raw_bytes()?;
        }
        let rest = std::mem::take(&mut self.pending);
        self.decode(&rest, options)
    }

    /// Decodes all whole steps of `pending` and `chars` but the last, which may end in padding.
    fn decode(&mut self, mut chars: &[u8], options: &Options) -> Result<()> {
        while let Stage::Decoding { conversion, .. } = &mut self.stage {
            let step = conversion.step_chars();
            let is_valid;
            if self.pending.is_empty() {
                let whole = chars.len().saturating_sub(1) / step * step;
                let used = if whole > 0 { conversion.decode_steps(&chars[..whole], options.threads)? } else { 0 };
                (self.taken, chars, is_valid) = (self.taken + used, &chars[used..], used == whole);
                if is_valid {
                    break;
                }
            } else {
                let lacking = self.pending.len().next_multiple_of(step) - self.pending.len();
                if chars.len() <= lacking {
                    break;
                }
                try_extend(&mut self.pending, &chars[..lacking])?;
                let used = conversion.decode_steps(&self.pending, options.threads)?;
                self.pending.drain(..used);
                (self.taken, chars, is_valid) = (self.taken + used, &chars[lacking..], self.pending.is_empty());
            }
            if !is_valid {
                let Types { wire, highest, .. } = conversion.types;
                self.end_decoding()?;
                if wire != IdType::U8 || highest != Types::BYTES.highest {
                    self.store_raw_bytes()?;
                }
            }
        }
        try_extend(&mut self.pending, chars)
    }

    fn store_raw_bytes(&mut self) -> Result<()> {
        let (conversion, first_byte) = (Conversion::new(Types::BYTES, None, None)?, (self.taken - self.prefix) / 4 * 3);
        self.stage = Stage::Decoding { conversion: conversion.into(), start: self.taken, first_byte, row_ids: None };
        Ok(())
    }

    fn end_decoding(&mut self) -> Result<()> {
        match std::mem::replace(&mut self.stage, Stage::Damaged) {
            Stage::Decoding { conversion, start, first_byte, row_ids } => {
                self.text.push(self.taken - start, Segment::Ids(conversion.finish(self.prefix, first_byte, row_ids)?))
            }
            _ => Ok(()),
        }
    }
}
