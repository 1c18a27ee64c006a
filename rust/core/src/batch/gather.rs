//! Reads some columns of a source's rows, and leaves the others untouched.

use std::ops::Range;

use crate::arch::convert;
use crate::model::fallible::{filled_vec, try_push};
use crate::model::ids::{Id, with_id_type};
use crate::{IdType, Result, Shape, Source};

/// Reading across a gap of this many ids costs less than starting another read.
const SMALL_GAP: usize = 32;
const CACHE_LINE: usize = 64;

/// The parts of a row to read. They are laid end to end, which makes a *gathered row*.
pub(super) struct Gather {
    /// Ranges of ids within a row of the source, in order.
    spans: Vec<Range<usize>>,
    /// The ids in a gathered row.
    pub width: usize,
    /// Where each wanted column begins in a gathered row.
    pub starts: Vec<usize>,
    /// Where each wanted column begins in a row of the source.
    pub starts_in_source: Vec<usize>,
}

impl Gather {
    /// `columns` may come in any order, and more than once.
    pub fn new(shape: Shape, columns: &[usize]) -> Result<Self> {
        let (top_k, mut start_of) = (shape.top_k(), filled_vec(None, shape.layers())?);
        columns.iter().for_each(|&column| start_of[column] = Some(0));
        let (mut spans, mut width) = (Vec::<Range<usize>>::new(), 0);
        for (column, start) in start_of.iter_mut().enumerate().filter(|(_, start)| start.is_some()) {
            let cell = column * top_k..(column + 1) * top_k;
            match spans.last_mut() {
                Some(span) if cell.start - span.end <= SMALL_GAP => {
                    width += cell.end - span.end;
                    span.end = cell.end;
                }
                _ => {
                    width += top_k;
                    try_push(&mut spans, cell)?;
                }
            }
            *start = Some(width - top_k);
        }
        let mut starts = Vec::new();
        starts.try_reserve_exact(columns.len())?;
        starts.extend(columns.iter().filter_map(|&column| start_of[column]));
        let starts_in_source = columns.iter().map(|column| column * top_k).collect();
        Ok(Self { spans, width, starts, starts_in_source })
    }

    /// Fills `out` with gathered rows, from `first_row` on. The ids are not checked, but one that int16
    /// cannot hold becomes `i16::MIN`, which no check accepts. `scratch` may be kept for the next call.
    pub fn read(&self, source: &Source, first_row: usize, out: &mut [i16], scratch: &mut Vec<u64>) -> Result<()> {
        if source.id_type == IdType::I16 {
            return self.read_as_sent(source, first_row, out);
        }
        if scratch.len() < out.len() {
            *scratch = filled_vec(0, out.len())?;
        }
        with_id_type!(source.id_type, S => {
            let sent = &mut bytemuck::cast_slice_mut::<_, S>(scratch)[..out.len()];
            self.read_as_sent(source, first_row, sent)?;
            narrow(sent, out);
        });
        Ok(())
    }

    /// Appends an address in each cache line that reading these rows will touch, if the source has an address.
    pub fn list_cache_lines(&self, source: &Source, rows: Range<usize>, out: &mut Vec<usize>) -> Result<()> {
        let Some(base) = source.address_of(0).map(<*const u8>::addr) else { return Ok(()) };
        let (row_ids, width) = (source.shape.row_ids(), source.id_type.width());
        // A span that is not aligned touches up to two more lines than it fills.
        out.try_reserve(rows.len() * (self.width * width / CACHE_LINE + 2 * self.spans.len()))?;
        for row in rows {
            let address = |id: usize| base + (row * row_ids + id) * width;
            for span in &self.spans {
                let lines = address(span.start) / CACHE_LINE..address(span.end).div_ceil(CACHE_LINE);
                out.extend(lines.map(|line| line * CACHE_LINE));
            }
        }
        Ok(())
    }

    fn read_as_sent<S: Id>(&self, source: &Source, first_row: usize, out: &mut [S]) -> Result<()> {
        let row_ids = source.shape.row_ids();
        let read =
            |first: usize, out: &mut [S]| source.read_bytes(first * size_of::<S>(), bytemuck::cast_slice_mut(out));
        if self.width == row_ids {
            return read(first_row * row_ids, out);
        }
        for (row, out) in (first_row..).zip(out.chunks_exact_mut(self.width)) {
            let mut done = 0;
            for span in &self.spans {
                read(row * row_ids + span.start, &mut out[done..][..span.len()])?;
                done += span.len();
            }
        }
        Ok(())
    }
}

fn narrow<S: Id>(sent: &[S], out: &mut [i16]) {
    let is_too_wide = |id: S| i16::try_from(id.into()).is_err();
    let (lowest, highest) = convert(sent, out);
    if is_too_wide(lowest) || is_too_wide(highest) {
        out.iter_mut().zip(sent).filter(|(_, id)| is_too_wide(**id)).for_each(|(slot, _)| *slot = i16::MIN);
    }
}
