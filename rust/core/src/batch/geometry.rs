//! Which token each row of a batch belongs to. This is arithmetic on lengths: no id is read here.

use std::ops::Range;

use super::labels::no_memory;
use crate::model::fallible::try_push;
use crate::{Result, fail};

/// Far above any batch, and low enough that sums of rows cannot overflow.
const MAX_ROWS: usize = 1 << 48;

/// Consecutive rows of the output that hold consecutive tokens of one sample, or padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// For padding, the sample that it lies beside. A batch without samples has padding of sample 0.
    pub sample: usize,
    /// The position of the first token. For padding, how many of the sample's tokens come before it.
    pub position: usize,
    pub rows: usize,
    /// The first row of the output.
    pub destination: usize,
    pub is_padding: bool,
}

impl Run {
    pub fn destinations(&self) -> Range<usize> {
        self.destination..self.destination + self.rows
    }

    /// The part that is written to `rows` of the output, which it must overlap.
    fn clipped(self, rows: &Range<usize>) -> Self {
        let (destination, end) = (self.destination.max(rows.start), self.destinations().end.min(rows.end));
        let skipped = if self.is_padding { 0 } else { destination - self.destination };
        Self { position: self.position + skipped, rows: end - destination, destination, ..self }
    }
}

/// Which side of a sample `stack` pads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Left,
    Right,
}

/// The size of a packed batch: `at_least` rows, or else the samples' total, rounded up to `multiple`.
#[derive(Clone, Copy)]
pub struct Total {
    pub at_least: Option<usize>,
    pub multiple: usize,
}

/// Runs that cover every row of the output once, in order. A sample's positions rise along them.
pub struct Geometry {
    lengths: Vec<usize>,
    runs: Vec<Run>,
    rows: usize,
}

impl Geometry {
    /// Samples end to end, each padded to a multiple of `align`.
    pub fn packed(lengths: Vec<usize>, align: usize, total: Total) -> Result<Self> {
        let (offsets, rows) = packed_offsets(&lengths, align, total)?;
        let mut geometry = Self::empty(lengths);
        for (sample, bounds) in offsets.windows(2).enumerate() {
            geometry.push_positions(sample, 0..bounds[1] - bounds[0])?;
        }
        geometry.push_tail(rows - geometry.rows)?;
        Ok(geometry)
    }

    /// Each sample padded to `width`, or else to the length of the longest.
    pub fn stacked(lengths: Vec<usize>, width: Option<usize>, side: Side) -> Result<Self> {
        let width = width.unwrap_or_else(|| lengths.iter().copied().max().unwrap_or(0));
        check_ends(lengths.iter().copied(), "pad_to", width)?;
        let mut geometry = Self::empty(lengths);
        for sample in 0..geometry.lengths.len() {
            let before = if side == Side::Left { width - geometry.lengths[sample] } else { 0 };
            geometry.push(sample, 0, before, true)?;
            geometry.push_positions(sample, 0..width - before)?;
        }
        Ok(geometry)
    }

    /// `mask` is `[samples, width]`. Each sample's tokens go to the positions where its row of the mask is not zero.
    pub fn masked(lengths: Vec<usize>, mask: &[u8], width: usize) -> Result<Self> {
        if lengths.len().checked_mul(width) != Some(mask.len()) {
            fail!(Alignment { field: "attention_mask" }, "attention_mask: expected one row for each sample");
        }
        let mut geometry = Self::empty(lengths);
        for sample in 0..geometry.lengths.len() {
            let mut position = 0;
            for cells in mask[sample * width..][..width].chunk_by(|a, b| (*a == 0) == (*b == 0)) {
                geometry.push(sample, position, cells.len(), cells[0] == 0)?;
                position += if cells[0] == 0 { 0 } else { cells.len() };
            }
            let tokens = geometry.lengths[sample];
            if position != tokens {
                fail!(
                    Alignment { field: "attention_mask", expected: tokens, got: position },
                    "attention_mask: expected {tokens} ones for the tokens of sample {sample}, got {position}"
                );
            }
        }
        Ok(geometry)
    }

    /// The number of tokens of each sample.
    pub fn lengths(&self) -> &[usize] {
        &self.lengths
    }

    pub fn runs(&self) -> &[Run] {
        &self.runs
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The runs that cover `rows` of the output, cut to them.
    pub(super) fn runs_within(&self, rows: Range<usize>) -> impl Iterator<Item = Run> {
        let (first, end) = (self.runs.partition_point(|run| run.destinations().end <= rows.start), rows.end);
        self.runs[first..].iter().take_while(move |run| run.destination < end).map(move |run| run.clipped(&rows))
    }

    pub(super) fn empty(lengths: Vec<usize>) -> Self {
        Self { lengths, runs: Vec::new(), rows: 0 }
    }

    pub(super) fn reserve(&mut self, runs: usize) -> Result<()> {
        self.runs.try_reserve_exact(runs).map_err(|_| no_memory(runs, size_of::<Run>()))
    }

    /// Appends these positions of a sample. Those beyond its length are padding.
    pub(super) fn push_positions(&mut self, sample: usize, positions: Range<usize>) -> Result<()> {
        let length = self.lengths.get(sample).copied().unwrap_or(0);
        let tokens = positions.end.min(length).saturating_sub(positions.start);
        self.push(sample, positions.start, tokens, false)?;
        self.push(sample, length, positions.len() - tokens, true)
    }

    fn push_tail(&mut self, rows: usize) -> Result<()> {
        self.push(self.lengths.len().saturating_sub(1), self.lengths.last().copied().unwrap_or(0), rows, true)
    }

    fn push(&mut self, sample: usize, position: usize, rows: usize, is_padding: bool) -> Result<()> {
        if rows > 0 {
            try_push(&mut self.runs, Run { sample, position, rows, destination: self.rows, is_padding })?;
            self.rows = within_limit(self.rows + rows)?;
        }
        Ok(())
    }
}

/// Returns the offsets of the padded samples, followed by the end of the last one, and the batch's total rows.
pub(super) fn packed_offsets(lengths: &[usize], align: usize, total: Total) -> Result<(Vec<usize>, usize)> {
    for (name, value) in [("align", align), ("pad_to_multiple", total.multiple)] {
        if value == 0 {
            fail!(Usage { field: name, got: 0 }, "{name} must be at least 1, got 0");
        }
    }
    let (mut offsets, mut end) = (Vec::new(), 0);
    offsets.try_reserve_exact(lengths.len() + 1)?;
    offsets.push(0);
    for length in lengths {
        end = within_limit(end + length.next_multiple_of(align))?;
        offsets.push(end);
    }
    let rows = total.at_least.unwrap_or(end);
    check_ends(offsets[1..].iter().copied(), "pad_to", rows)?;
    Ok((offsets, within_limit(rows.next_multiple_of(total.multiple))?))
}

/// Checks that no sample ends beyond `limit`, which is the value of the option `name`.
pub(super) fn check_ends(ends: impl Iterator<Item = usize>, name: &str, limit: usize) -> Result<()> {
    match ends.enumerate().find(|&(_, end)| end > limit) {
        Some((sample, end)) => fail!(
            Alignment { field: &format!("sample {sample}"), expected: limit, got: end },
            "sample {sample} does not fit {name}={limit}: it ends at token {end}"
        ),
        None => Ok(()),
    }
}

pub(super) fn within_limit(rows: usize) -> Result<usize> {
    if rows > MAX_ROWS {
        fail!(Limit { expected: MAX_ROWS, got: rows }, "the batch's tokens must be at most {MAX_ROWS}");
    }
    Ok(rows)
}
