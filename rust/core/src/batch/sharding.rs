//! The rows of one rank, under context parallelism (CP) and sequence parallelism (SP).
//!
//! Take samples `a` of 5 tokens and `b` of 3, `align` 4, two CP ranks and two SP ranks. `.` is padding.
//!
//! ```text
//! padded                 a0 a1 a2 a3 a4 .  .  .    b0 b1 b2 .
//! zigzag's CP ranks      0  0  1  1  1  1  0  0    0  1  1  0     four chunks of each sample
//! CP rank 0              a0 a1 .  .  b0 .
//! its SP ranks           0  0  0  1  1  1                         two blocks of the whole
//! ```

use std::ops::Range;

use super::geometry::{Geometry, Total, check_ends, packed_offsets, within_limit};
use crate::model::fallible::try_push;
use crate::{Result, fail};

/// One of `size` ranks.
#[derive(Clone, Copy)]
pub struct Rank {
    index: usize,
    size: usize,
    /// The option that it came from.
    name: &'static str,
}

impl Rank {
    pub fn new(name: &'static str, index: usize, size: usize) -> Result<Self> {
        if index >= size {
            fail!(Usage { field: name }, "{name} must be (rank, size) with rank below size, got ({index}, {size})");
        }
        Ok(Self { index, size, name })
    }

    /// This rank's share when `rows` are cut into equal blocks. `what` names the rows in an error.
    fn block(self, rows: usize, what: &str) -> Result<Range<usize>> {
        let share = self.divide(rows, 1, what)?;
        Ok(self.index * share..(self.index + 1) * share)
    }

    /// Cuts `rows` into twice as many chunks as ranks. Rank `i` gets chunk `i` from the front and from the back.
    fn zigzag(self, rows: usize, what: &str) -> Result<[Range<usize>; 2]> {
        if self.size == 1 {
            return Ok([0..rows, rows..rows]);
        }
        let chunk = self.divide(rows, 2, what)?;
        Ok([self.index, 2 * self.size - 1 - self.index].map(|index| index * chunk..(index + 1) * chunk))
    }

    fn divide(self, rows: usize, chunks_each: usize, what: &str) -> Result<usize> {
        let (Self { name, size, .. }, chunks) = (self, chunks_each * self.size);
        if !rows.is_multiple_of(chunks) {
            let cut = if chunks_each == 2 { "zigzag over " } else { "" };
            fail!(
                Usage { field: name, expected: chunks, got: rows },
                "{cut}{size} {name} ranks: expected {what} to be a multiple of {chunks}, got {rows}"
            );
        }
        Ok(rows / chunks)
    }
}

/// How CP cuts tokens.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Split {
    Zigzag,
    Contiguous,
}

/// Whether the padding that ends a packed zigzag is part of the last sample, or follows on each rank.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tail {
    Last,
    Own,
}

#[derive(Clone, Copy)]
pub struct Sharding {
    pub cp: Rank,
    pub sp: Rank,
    pub split: Split,
}

/// A sample, and positions in it. Those beyond its length are padding.
type Piece = (usize, Range<usize>);

impl Sharding {
    /// This rank's rows of samples that lie end to end (THD).
    pub fn packed(self, lengths: Vec<usize>, align: usize, total: Total, tail: Tail) -> Result<Geometry> {
        let (offsets, rows) = packed_offsets(&lengths, align, total)?;
        if self.split == Split::Zigzag {
            self.cp.zigzag(align, "align")?;
        }
        self.cut_packed(lengths, &offsets, rows, tail)
    }

    /// The same for samples that the trainer has placed: sample i and its padding lie from `offsets[i]` to
    /// `offsets[i + 1]`. Any further offsets mark sequences of padding.
    pub fn placed(self, lengths: Vec<usize>, offsets: &[usize]) -> Result<Geometry> {
        let (samples, segments) = (lengths.len(), offsets.len().saturating_sub(1));
        if offsets.first() != Some(&0) || !offsets.is_sorted() {
            fail!(Usage { field: "offsets" }, "offsets must begin at 0 and never fall");
        }
        if segments < samples {
            fail!(
                Alignment { field: "offsets", expected: samples, got: segments },
                "expected a packed sequence for each of the {samples} samples, got {segments}"
            );
        }
        for (sample, (&tokens, bounds)) in lengths.iter().zip(offsets.windows(2)).enumerate() {
            let room = bounds[1] - bounds[0];
            if tokens > room {
                fail!(
                    Alignment { field: &format!("sample {sample}"), expected: room, got: tokens },
                    "sample {sample} has {tokens} tokens, but its packed sequence has room for {room}"
                );
            }
        }
        self.cut_packed(lengths, &offsets[..=samples], within_limit(offsets[segments])?, Tail::Own)
    }

    /// `offsets` bound the padded samples, and more padding follows them up to `rows`.
    fn cut_packed(self, lengths: Vec<usize>, offsets: &[usize], rows: usize, tail: Tail) -> Result<Geometry> {
        let (last, extra) = (lengths.len().saturating_sub(1), rows - offsets[lengths.len()]);
        let padded = offsets.windows(2).map(|bounds| bounds[1] - bounds[0]).enumerate();
        let beyond_last = |rows: usize| {
            let length = lengths.last().copied().unwrap_or(0);
            (last, length..length + rows)
        };
        let mut pieces = Vec::new();
        pieces.try_reserve_exact(2 * lengths.len() + 1)?;
        if self.split == Split::Contiguous {
            pieces.extend(padded.map(|(sample, rows)| (sample, 0..rows)).chain([beyond_last(extra)]));
            pieces = cut(&pieces, self.cp.block(rows, "the padded total")?)?;
        } else {
            let in_last = if tail == Tail::Last && !lengths.is_empty() { extra } else { 0 };
            for (sample, rows) in padded {
                let rows = if sample == last { rows + in_last } else { rows };
                let what = if sample == last { "the padded last sample" } else { "each padded sample" };
                pieces.extend(self.cp.zigzag(rows, what)?.map(|chunk| (sample, chunk)));
            }
            pieces.push(beyond_last(self.cp.block(extra - in_last, "the padding at the end")?.len()));
        }
        let mut geometry = Geometry::empty(lengths);
        for (sample, positions) in self.sp_block(&pieces)? {
            geometry.push_positions(sample, positions)?;
        }
        Ok(geometry)
    }

    /// This rank's rows of samples that are each padded to `width` (BSHD). The order is sequence-major:
    /// one position of every sample, and then the next position.
    pub fn stacked(self, lengths: Vec<usize>, width: usize) -> Result<Geometry> {
        check_ends(lengths.iter().copied(), "width", width)?;
        let chunks = match self.split {
            Split::Zigzag => self.cp.zigzag(width, "width")?,
            Split::Contiguous => [self.cp.block(width, "width")?, 0..0],
        };
        let (samples, line) = (lengths.len(), self.sp_block(&chunks.map(|chunk| (0, chunk)))?);
        let mut geometry = Geometry::empty(lengths);
        if samples == 1 {
            line.into_iter().try_for_each(|(_, positions)| geometry.push_positions(0, positions))?;
        } else if samples > 1 {
            geometry.reserve(within_limit(rows_of(&line).saturating_mul(samples))?)?;
            for position in line.into_iter().flat_map(|(_, positions)| positions) {
                (0..samples).try_for_each(|sample| geometry.push_positions(sample, position..position + 1))?;
            }
        }
        Ok(geometry)
    }

    /// SP cuts all that a CP rank holds, with no regard for where samples end.
    fn sp_block(self, pieces: &[Piece]) -> Result<Vec<Piece>> {
        cut(pieces, self.sp.block(rows_of(pieces), "the tokens of a cp rank")?)
    }
}

fn rows_of(pieces: &[Piece]) -> usize {
    pieces.iter().map(|(_, positions)| positions.len()).sum()
}

/// Lays the pieces end to end, and keeps only `rows` of them.
fn cut(pieces: &[Piece], rows: Range<usize>) -> Result<Vec<Piece>> {
    let (mut kept, mut offset) = (Vec::new(), 0);
    for (sample, positions) in pieces {
        let [first, end] = [rows.start, rows.end].map(|row| row.saturating_sub(offset).min(positions.len()));
        if first < end {
            try_push(&mut kept, (*sample, positions.start + first..positions.start + end))?;
        }
        offset += positions.len();
    }
    Ok(kept)
}
