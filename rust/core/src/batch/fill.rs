//! Writes filler to the rows that are not real.

use super::{BatchPlan, Order, Sample};
use crate::decode::read::BlockReader;
use crate::model::fallible::filled_vec;
use crate::model::ids::Id;
use crate::{Filler, Result};

/// The state of the search for a real row to repeat, in one sample.
#[derive(Clone, Copy, Default)]
struct Search {
    /// The positions before this one have been looked at.
    end: usize,
    /// The position of a real row.
    found: Option<usize>,
}

impl BatchPlan {
    /// One pass in row order, so that the cycle of balanced filler continues from one sample to the next.
    pub(super) fn fill_other_rows<D: Id>(&self, ids: &mut [D], mask: &[u8]) -> Result<()> {
        let filler = self.options.filler;
        if filler == Filler::Missing {
            filler.check_fits::<D>()?;
        }
        if ids.is_empty() || !mask.contains(&0) {
            return Ok(());
        }
        if filler == Filler::Repeat {
            return self.repeat_real_rows(ids, mask);
        }
        filler.check_fits::<D>()?;
        // By layer, filler is written to the first layer and copied to the others.
        let row_ids = if self.options.order == Order::ByToken { self.row_ids() } else { self.shape.top_k() };
        let (first_layer, other_layers) = ids.split_at_mut(mask.len() * row_ids);
        let (mut end, mut written) = (0, 0);
        while let Some(real_rows) = memchr::memchr(0, &mask[end..]) {
            let start = end + real_rows;
            end = memchr::memchr(1, &mask[start..]).map_or(mask.len(), |rows| start + rows);
            let span = start * row_ids..end * row_ids;
            for row in first_layer[span.clone()].chunks_exact_mut(row_ids) {
                filler.write(row, written, None);
                written += 1;
            }
            for layer in other_layers.chunks_exact_mut(first_layer.len()) {
                layer[span.clone()].copy_from_slice(&first_layer[span.clone()]);
            }
        }
        Ok(())
    }

    /// The row to repeat comes from the source, because a shard may not hold it.
    fn repeat_real_rows<D: Id>(&self, ids: &mut [D], mask: &[u8]) -> Result<()> {
        let (top_k, mut row) = (self.shape.top_k(), filled_vec(0, self.shape.row_ids())?);
        let mut searches = filled_vec(Search::default(), self.samples.len())?;
        let (row_stride, layer_stride) = match self.options.order {
            Order::ByToken => (self.row_ids(), top_k),
            Order::ByLayer => (top_k, mask.len() * top_k),
        };
        for run in self.geometry.runs() {
            let mut destination = run.destination;
            for flags in mask[run.destinations()].chunk_by(|a, b| a == b) {
                let (destinations, skipped) = (destination..destination + flags.len(), destination - run.destination);
                destination = destinations.end;
                if flags[0] == 1 {
                    continue;
                }
                row.fill(0);
                if let Some(sample) = self.samples.get(run.sample) {
                    let position = run.position + if run.is_padding { 0 } else { skipped };
                    self.read_row_to_repeat::<D>(sample, position, &mut searches[run.sample], &mut row)?;
                }
                for destination in destinations {
                    for (layer, column) in self.kept.iter().enumerate() {
                        let out = &mut ids[destination * row_stride + layer * layer_stride..][..top_k];
                        out.iter_mut().zip(&row[column * top_k..]).for_each(|(slot, &id)| *slot = D::from_i16(id));
                    }
                }
            }
        }
        Ok(())
    }

    /// Reads the last real row before `position`, or else the first real row, or else zeros. Calls for one
    /// sample come in rising positions, so `search` resumes where it stopped, and looks at each row at most once.
    fn read_row_to_repeat<D: Id>(
        &self,
        sample: &Sample,
        position: usize,
        search: &mut Search,
        row: &mut [i16],
    ) -> Result<()> {
        let held = sample.real_positions();
        let mut is_real = |position| match sample.row_at(position) {
            Some((source, index)) => self.read_whole_row(source, index, row),
            None => Ok(false),
        };
        let searched = search.end.max(held.start);
        search.end = position.min(held.end).max(searched);
        for position in (searched..search.end).rev() {
            if is_real(position)? {
                search.found = Some(position);
                break;
            }
        }
        while search.found.is_none() && search.end < held.end {
            search.found = is_real(search.end)?.then_some(search.end);
            search.end += 1;
        }
        let Some((source, index)) = search.found.and_then(|position| sample.row_at(position)) else {
            row.fill(0);
            return Ok(());
        };
        self.read_whole_row(source, index, row)?;
        if self.options.order == Order::ByLayer {
            let (top_k, reader) = (self.shape.top_k(), BlockReader::new(source, Some(&self.options.layout))?);
            for &column in &self.kept {
                self.check_cell::<D>(&reader, index, column, &row[column * top_k..][..top_k])?;
            }
        }
        Ok(())
    }
}
