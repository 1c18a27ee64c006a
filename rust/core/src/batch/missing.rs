//! Finds the rows that no router wrote, without reading the others in full.

use std::ops::Range;

use super::BatchPlan;
use super::plan::Transfer;
use crate::decode::read::BlockReader;
use crate::model::fallible::filled_vec;
use crate::runtime::threads::{Workers, ranges};
use crate::wire::source::Encoding;
use crate::{Result, Source, fail};

/// How many rows are probed in one go.
const PROBED_ROWS: usize = 256;
const TASK_ROWS: usize = 8 * PROBED_ROWS;
/// Probing a row waits for memory about as long as copying this many bytes takes.
const PROBE_COST_BYTES: usize = 384;

impl BatchPlan {
    /// Sets `missing` for each token that has no real row. A sample's last token is not expected to have one.
    pub(super) fn mark_missing(&self, mask: &[u8], missing: &mut [u8]) {
        for run in self.geometry.runs().iter().filter(|run| !run.is_padding) {
            let before_last = self.geometry.lengths()[run.sample] - 1 - run.position;
            let rows = run.destination..run.destination + run.rows.min(before_last);
            missing[rows.clone()].iter_mut().zip(&mask[rows]).for_each(|(flag, is_real)| *flag = 1 - is_real);
        }
    }

    /// Looks at every row of every sample, also those that the output does not hold. So all ranks raise the
    /// same error, and none is left waiting for another.
    pub(super) fn refuse_missing_rows(&self) -> Result<()> {
        let lengths = self.geometry.lengths();
        let tasks = self.samples.iter().zip(lengths).flat_map(|(sample, &tokens)| {
            sample.parts.iter().flat_map(move |part| {
                let needed = tokens.saturating_sub(1 + part.origin()).min(part.real_rows());
                ranges(0..needed, TASK_ROWS).map(move |rows| (part, rows))
            })
        });
        Workers::new(None, lengths.iter().sum::<usize>().saturating_mul(PROBE_COST_BYTES)).run(tasks, |(part, rows)| {
            Probe::new(self)?.visit_absent_rows(part, rows, |row| {
                let (field, position) = (&part.field, part.origin() + row);
                fail!(
                    Missing { field: field, position: position, remedy: "own_choice" },
                    "{field}: the row at position {position} is missing: it is all -1 or all zeros"
                )
            })
        })
    }

    /// Sets `mask` when there is no router's layer to copy. So every pipeline stage gets the same mask.
    pub(super) fn mark_by_probing(&self, mask: &mut [u8]) -> Result<()> {
        let mut probe = Probe::new(self)?;
        for Transfer { source, rows, destination } in self.transfers(0..mask.len()) {
            let mask = &mut mask[destination..][..rows.len()];
            mask.fill(1);
            probe.visit_absent_rows(source, rows.clone(), |row| {
                mask[row - rows.start] = 0;
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Reads every column of one row, and says whether the row is real.
    pub(super) fn read_whole_row(&self, source: &Source, row: usize, out: &mut [i16]) -> Result<bool> {
        BlockReader::new(source, Some(&self.lenient))?.read(row * out.len(), out)?;
        Ok(!self.columns.is_absent(out))
    }
}

/// Reads up to eight bytes of one router's cell in each row. Whatever the type of the ids, the bytes of a blank cell
/// are all 0 or all 255, and only then is the whole row read.
struct Probe<'a> {
    plan: &'a BatchPlan,
    column: usize,
    words: [[u8; 8]; PROBED_ROWS],
    whole_row: Vec<i16>,
}

impl<'a> Probe<'a> {
    fn new(plan: &'a BatchPlan) -> Result<Self> {
        let column = plan.columns.is_moe.iter().rposition(|&is_moe| is_moe).unwrap_or(0);
        Ok(Self { plan, column, words: [[0; 8]; PROBED_ROWS], whole_row: filled_vec(0, plan.shape.row_ids())? })
    }

    fn visit_absent_rows(
        &mut self,
        source: &Source,
        rows: Range<usize>,
        mut visit: impl FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        let cell_bytes = source.shape.top_k() * source.id_type.width();
        let (stride, size) = (source.shape.layers() * cell_bytes, cell_bytes.min(8));
        let all_set = u64::MAX >> (64 - 8 * size);
        for rows in ranges(rows, PROBED_ROWS) {
            let (offset, words) = (rows.start * stride + self.column * cell_bytes, &mut self.words[..rows.len()]);
            if size == 8 && matches!(source.encoding, Encoding::Raw) {
                source.memory.copy_words(offset, stride, words);
            } else {
                for (index, word) in words.iter_mut().enumerate() {
                    source.read_bytes(offset + index * stride, &mut word[..size])?;
                }
            }
            for (row, &mut word) in rows.zip(words) {
                let may_be_blank = [0, all_set].contains(&(u64::from_le_bytes(word) & all_set));
                if may_be_blank && !self.plan.read_whole_row(source, row, &mut self.whole_row)? {
                    visit(row)?;
                }
            }
        }
        Ok(())
    }
}
