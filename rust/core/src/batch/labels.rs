//! The small arrays that say what each row of a batch is.

use std::sync::Arc;

use super::Geometry;
use crate::{Error, Memory, Result, Storage, error, fail};

/// What a label holds at padding.
const PADDING: i32 = -1;

impl Geometry {
    /// Memory with this many bytes for each row, or an error that says how much was asked for.
    pub fn allocate(&self, row_bytes: usize) -> Result<Storage> {
        Storage::new(self.rows() * row_bytes).map_err(|_| no_memory(self.rows(), row_bytes))
    }

    /// A value of `width` bytes for each row, such as its token, and the byte `padding` at padding.
    ///
    /// `tails` holds the values of each sample's last tokens. The tokens before those get zeros.
    pub fn lay_out(&self, tails: &[Arc<dyn Memory>], width: usize, padding: u8) -> Result<Storage> {
        let fits = |(tail, &tokens): (&Arc<dyn Memory>, &usize)| tail.size() <= tokens * width;
        if tails.len() != self.lengths().len() || !tails.iter().zip(self.lengths()).all(fits) {
            fail!(Alignment, "expected at most one value for each token of each sample");
        }
        let mut storage = self.allocate(width)?;
        for run in self.runs() {
            let out = &mut storage.bytes_mut()[run.destination * width..][..run.rows * width];
            if run.is_padding {
                out.fill(padding);
                continue;
            }
            let (tail, first) = (&tails[run.sample], run.position * width);
            let tail_start = self.lengths()[run.sample] * width - tail.size();
            let (zeros, values) = out.split_at_mut(tail_start.saturating_sub(first).min(out.len()));
            zeros.fill(0);
            tail.copy_to(first.saturating_sub(tail_start), values);
        }
        Ok(storage)
    }

    /// The sample and the position of each row: int32, `[2, rows]`.
    pub fn origins(&self) -> Result<Storage> {
        let most = self.lengths().iter().copied().fold(self.lengths().len(), usize::max);
        if i32::try_from(most).is_err() {
            fail!(Limit { expected: i32::MAX, got: most }, "a shard's samples and positions must fit int32");
        }
        let mut storage = self.allocate(2 * size_of::<i32>())?;
        let (samples, positions) = as_int32(&mut storage).split_at_mut(self.rows());
        for run in self.runs() {
            let (samples, positions) = (&mut samples[run.destinations()], &mut positions[run.destinations()]);
            if run.is_padding {
                samples.fill(PADDING);
                positions.fill(PADDING);
            } else {
                samples.fill(run.sample as i32);
                positions.iter_mut().enumerate().for_each(|(row, slot)| *slot = (run.position + row) as i32);
            }
        }
        Ok(storage)
    }

    /// For a packed batch, the row where each sample begins and where the last one's alignment ends.
    pub fn offsets(&self, align: usize) -> impl Iterator<Item = usize> {
        let ends = self.lengths().iter().scan(0, move |end, length| {
            *end += length.next_multiple_of(align.max(1));
            Some(*end)
        });
        [0].into_iter().chain(ends)
    }
}

pub(super) fn no_memory(rows: usize, row_bytes: usize) -> Error {
    let gibibytes = rows as f64 * row_bytes as f64 / f64::from(1 << 30);
    error!(OutOfMemory, "no memory for a batch of {rows} tokens, padding included: it takes {gibibytes:.2} GiB")
}

fn as_int32(storage: &mut Storage) -> &mut [i32] {
    bytemuck::cast_slice_mut(storage.bytes_mut())
}
