//! The small arrays that say what each row of a batch is.

use super::{BatchPlan, Geometry};
use crate::{Result, Storage, fail};

/// What a label holds at padding.
const PADDING: i32 = -1;

impl Geometry {
    /// The sample and the position of each row: int32, `[2, rows]`.
    pub fn origins(&self) -> Result<Storage> {
        let most = self.lengths().iter().copied().fold(self.lengths().len(), usize::max);
        if i32::try_from(most).is_err() {
            fail!(Limit { expected: i32::MAX, got: most }, "a shard's samples and positions must fit int32");
        }
        let mut storage = Storage::new(2 * self.rows() * size_of::<i32>())?;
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

impl BatchPlan {
    /// The token of each row as int32, if every sample has token ids.
    pub fn token_ids(&self) -> Result<Option<Storage>> {
        if self.samples.iter().any(|sample| sample.token_ids.is_none()) {
            return Ok(None);
        }
        let mut storage = Storage::new(self.geometry.rows() * size_of::<i32>())?;
        let tokens = as_int32(&mut storage);
        for run in self.geometry.runs() {
            let out = &mut tokens[run.destinations()];
            match self.samples.get(run.sample).and_then(|sample| sample.token_ids.as_ref()) {
                Some(ids) if !run.is_padding => {
                    ids.copy_to(run.position * size_of::<i32>(), bytemuck::cast_slice_mut(out));
                }
                _ => out.fill(PADDING),
            }
        }
        Ok(Some(storage))
    }

    /// Sets `missing` for each token that has no real row. A sample's last token is not expected to have one.
    pub(super) fn mark_missing(&self, mask: &[u8], missing: &mut [u8]) {
        for run in self.geometry.runs().iter().filter(|run| !run.is_padding) {
            let before_last = self.geometry.lengths()[run.sample] - 1 - run.position;
            let rows = run.destination..run.destination + run.rows.min(before_last);
            missing[rows.clone()].iter_mut().zip(&mask[rows]).for_each(|(flag, is_real)| *flag = 1 - is_real);
        }
    }
}

fn as_int32(storage: &mut Storage) -> &mut [i32] {
    bytemuck::cast_slice_mut(storage.bytes_mut())
}
