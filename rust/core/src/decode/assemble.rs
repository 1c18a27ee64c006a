//! Decodes a plan into one allocation.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::decode::read::BlockReader;
use crate::model::ids::Id;
use crate::runtime::storage::BEYOND_CACHE;
use crate::runtime::threads::{TASK_BYTES, Workers};
use crate::{Filler, IdType, Options, Result, RoutedRows, RowFormat, Shape, Source, Storage, View, fail};

pub struct Routing {
    pub storage: View,
    pub shape: Shape,
    pub dtype: IdType,
    pub start: usize,
    pub padding: usize,
}

/// Consecutive rows of a source, or missing rows if there is no source.
pub(super) struct SourceRows<'a> {
    pub source: Option<&'a Source>,
    pub rows: Range<usize>,
}

/// Which rows make up a result, in order. Rows past `max_seq_len` are left out.
pub struct DecodePlan<'a> {
    /// Gives the layers and top_k. Its number of rows means nothing.
    pub(super) row_shape: Shape,
    pub(super) start: usize,
    /// The most rows that `max_seq_len` allows.
    capacity: usize,
    pub(super) rows: usize,
    pub(super) pieces: Vec<SourceRows<'a>>,
    filler: Option<Filler>,
    pub(super) padding: usize,
}

impl<'a> DecodePlan<'a> {
    pub(crate) fn new(row_shape: Shape, start: usize, options: &Options) -> Self {
        let capacity = options.max_seq_len.unwrap_or(usize::MAX).saturating_sub(start);
        Self { capacity, ..Self::uncut(row_shape, start) }
    }

    /// A plan that takes every row that it is given, whatever `max_seq_len` is.
    pub(super) fn uncut(row_shape: Shape, start: usize) -> Self {
        Self { row_shape, start, capacity: usize::MAX, rows: 0, pieces: Vec::new(), filler: None, padding: 0 }
    }

    /// The plan for some of this plan's rows.
    pub(super) fn slice(&self, wanted: Range<usize>) -> Self {
        let (mut plan, mut first) = (Self::uncut(self.row_shape, self.start + wanted.start), 0);
        for SourceRows { source, rows } in &self.pieces {
            let row_of = |index: usize| rows.start + index.saturating_sub(first).min(rows.len());
            plan.push(*source, row_of(wanted.start)..row_of(wanted.end));
            first += rows.len();
        }
        plan.push_filler(self.filler.filter(|_| wanted.end > first));
        plan
    }

    /// The rows as sent, with the payload's own start and filler.
    pub fn as_sent(source: &'a Source, options: &Options) -> Self {
        let mut plan = Self::new(source.shape, source.origin(), options);
        plan.push(Some(source), 0..source.shape.rows());
        plan.padding = plan.rows.saturating_sub(source.real_rows());
        plan
    }

    /// Makes room for this many more pieces, so that a long plan fails cleanly when memory is short.
    pub(crate) fn reserve(&mut self, pieces: usize) -> Result<()> {
        Ok(self.pieces.try_reserve_exact(pieces)?)
    }

    pub(crate) fn push(&mut self, source: Option<&'a Source>, rows: Range<usize>) {
        let kept = rows.len().min(self.capacity - self.rows);
        self.pieces.push(SourceRows { source, rows: rows.start..rows.start + kept });
        self.rows += kept;
    }

    /// Adds a filler row for the last token, which went through no forward pass.
    pub(crate) fn push_filler(&mut self, pad: Option<Filler>) {
        if pad.is_some() && self.rows < self.capacity {
            (self.filler, self.padding) = (pad, 1);
            self.rows += 1;
        }
    }

    /// About how many bytes decoding reads and writes.
    pub fn size(&self) -> usize {
        let widest = self.pieces.iter().filter_map(|piece| piece.source).map(|source| source.id_type.width()).max();
        self.rows.saturating_mul(self.row_shape.row_ids() * (widest.unwrap_or(0) + size_of::<i16>()))
    }

    /// The checks that need the plan as a whole: its size, and whether its ids were wrapped to fit a byte.
    pub(super) fn check(&self, options: &Options) -> Result<()> {
        if self.rows > 0 {
            self.row_shape.check_row_size()?;
        }
        let shape = self.row_shape.with_rows(self.rows)?;
        let (bytes, max_bytes) = (shape.ids() * options.dtype.width(), options.max_bytes);
        if bytes as u64 > max_bytes {
            fail!(
                Limit { field: "max_bytes", expected: max_bytes, got: bytes },
                "a result of shape {shape} takes {bytes} bytes, above max_bytes={max_bytes}"
            );
        }
        if let Some(layout) = &options.layout {
            for SourceRows { source, rows } in &self.pieces {
                source.map_or(Ok(()), |source| source.check_not_wrapped(layout, rows.clone()))?;
            }
        }
        Ok(())
    }
}

pub fn assemble(plan: &DecodePlan<'_>, options: &Options) -> Result<Routing> {
    plan.check(options)?;
    assemble_part(plan, options)
}

/// For some rows of a plan that has passed [`DecodePlan::check`]. Every id is still checked.
pub(super) fn assemble_part(plan: &DecodePlan<'_>, options: &Options) -> Result<Routing> {
    let shape = plan.row_shape.with_rows(plan.rows)?;
    let bytes = shape.ids() * options.dtype.width();
    let storage = match (already_decoded(plan, options), options.dtype) {
        (Some(mut view), dtype) => {
            // Text that came in pieces was decoded without regard to its rows, so they are looked at now.
            let find = || RoutedRows::find(view.bytes(), RowFormat::new(shape, dtype));
            view.routed = Some(view.routed.clone().unwrap_or_else(find));
            view
        }
        (None, IdType::U8) => decode::<u8>(plan, options, bytes)?,
        (None, IdType::I16) => decode::<i16>(plan, options, bytes)?,
        (None, other) => fail!(Usage, "dtype must be int16 or uint8, got {}", other.name()),
    };
    Ok(Routing { storage, shape, dtype: options.dtype, start: plan.start, padding: plan.padding })
}

/// The result without a copy, if its ids were decoded and checked earlier, and are contiguous in memory.
fn already_decoded(plan: &DecodePlan<'_>, options: &Options) -> Option<View> {
    let (row_ids, width) = (plan.row_shape.row_ids(), options.dtype.width());
    // The first piece's ids from its first wanted row on, and how many of those bytes the pieces so far have taken.
    let (mut ids, mut taken): (Option<View>, usize) = (None, 0);
    for SourceRows { source, rows } in plan.pieces.iter().filter(|piece| !piece.rows.is_empty()) {
        let (reader, wanted) =
            (BlockReader::new((*source)?, options.layout.as_ref()).ok()?, rows.start * row_ids..rows.end * row_ids);
        let decoded = reader.checked_ids(options.dtype, wanted.end)?;
        let (view, span) = decoded.spans(wanted.start * width..wanted.end * width).next()?;
        let own = (span.len() == wanted.len() * width).then(|| view.starting_at(span.start))?;
        if ids.get_or_insert_with(|| own.clone()).bytes().get(taken..)?.as_ptr() != own.bytes().as_ptr() {
            return None;
        }
        taken += wanted.len() * width;
    }
    let (ids, filler) = (ids?, if plan.filler.is_some() { row_ids * width } else { 0 });
    let is_zeros = ids.bytes().get(taken..taken + filler)?.iter().fold(0, |bits, byte| bits | byte) == 0;
    ids.slice_if_large(0..taken + filler).filter(|_| is_zeros && matches!(plan.filler, None | Some(Filler::Zeros)))
}

fn decode<D: Id>(plan: &DecodePlan<'_>, options: &Options, bytes: usize) -> Result<View> {
    let row_ids = plan.row_shape.row_ids();
    let mut readers = Vec::new();
    readers.try_reserve_exact(plan.pieces.len())?;
    let mut position = plan.start;
    for SourceRows { source, rows } in &plan.pieces {
        let mut reader = source.map(|source| BlockReader::new(source, options.layout.as_ref())).transpose()?;
        match &mut reader {
            Some(reader) => {
                reader.origin = position.saturating_sub(rows.start);
                reader.bypass_cache = bytes >= BEYOND_CACHE;
            }
            None if rows.is_empty() => {}
            None => Filler::Missing.check_fits::<D>()?,
        }
        readers.push(reader);
        position += rows.len();
    }
    plan.filler.map_or(Ok(()), Filler::check_fits::<D>)?;

    let mut storage = Storage::new(bytes)?;
    let ids: &mut [D] = bytemuck::cast_slice_mut(storage.bytes_mut());
    let (real, last) = ids.split_at_mut((position - plan.start) * row_ids);
    let task_rows = (TASK_BYTES / size_of::<D>() / row_ids).max(1);
    let (mut rest, routed_rows) = (&mut *real, AtomicUsize::new(position - plan.start));
    let mut rows_before = 0;
    let tasks = plan.pieces.iter().zip(&readers).flat_map(|(piece, reader)| {
        let out = rest.split_off_mut(..piece.rows.len() * row_ids).expect("the pieces add up to the rows");
        let first_rows = (piece.rows.start..).zip(rows_before..).step_by(task_rows);
        rows_before += piece.rows.len();
        out.chunks_mut(task_rows * row_ids).zip(first_rows).map(move |(out, first_rows)| (reader, first_rows, out))
    });
    Workers::new(options.threads, plan.size()).run(tasks, |(reader, (source_row, result_row), out)| -> Result<()> {
        let routed = match reader {
            Some(reader) => {
                reader.read(source_row * row_ids, out)?;
                reader.count_routed(source_row, out)
            }
            None => {
                Filler::Missing.write(out, 0, None);
                0
            }
        };
        if routed * row_ids < out.len() {
            routed_rows.fetch_min(result_row + routed, Relaxed);
        }
        Ok(())
    })?;
    for SourceRows { source, rows } in &plan.pieces {
        source.inspect(|source| source.mark_decoded(rows.start * row_ids..rows.end * row_ids));
    }
    if let Some(filler) = plan.filler {
        filler.write(last, 0, real.rchunks_exact(row_ids).next());
    }
    let mut view = View::from(storage);
    let format = RowFormat::new(plan.row_shape, D::TYPE);
    view.routed = Some(RoutedRows::first(routed_rows.into_inner(), view.bytes(), format));
    Ok(view)
}
