//! Finds missing rows. Rows that are known to be routed are skipped, and of the others only one cell is read.

use std::ops::Range;

use super::BatchPlan;
use super::plan::{Sample, Transfer};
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

    /// Fails at the first missing row of any sample, whether or not the output holds it. So all ranks raise the
    /// same error, and none is left waiting for another.
    ///
    /// Rows that are known to be routed are skipped, unless a missing row was `seen` while copying. Then every row is
    /// searched, in case someone has written to read-only memory, as torch allows.
    pub(super) fn refuse_missing_rows(&self, seen: bool) -> Result<()> {
        let searches = self.samples.iter().zip(self.geometry.lengths()).flat_map(|(sample, &tokens)| {
            sample.parts.iter().map(move |part| {
                let (first, rows) = (if seen { 0 } else { self.known_rows(sample, part) }, needed_rows(part, tokens));
                (sample, tokens, part, first.min(rows)..rows)
            })
        });
        let cost = searches.clone().map(|(.., rows)| rows.len()).sum::<usize>().saturating_mul(PROBE_COST_BYTES);
        let tasks = searches.flat_map(|(sample, tokens, part, rows)| {
            ranges(rows, TASK_ROWS).map(move |rows| (sample, tokens, part, rows))
        });
        Workers::new(None, cost).run(tasks, |(sample, tokens, part, rows)| {
            Probe::new(self)?.visit_absent_rows(part, rows, |row| {
                let (field, position) = (&part.field, part.origin() + row);
                // Filling would train without replay and hide that, so this error gives no such advice.
                if position == sample.real_positions().start && self.is_all_zeros(sample, tokens)? {
                    fail!(
                        Missing { field: field, position: position },
                        "{field}: all of its rows are zeros, so the server's MoE kernel captured no routing. Start the \
                         server with an MoE backend that does: for SGLang, choose another --moe-runner-backend"
                    );
                }
                fail!(
                    Missing { field: field, position: position, remedy: "own_choice" },
                    "{field}: the row at position {position} is missing: it is all -1 or all zeros"
                )
            })
        })
    }

    /// How many of the first rows of a sample's `part` are known not to be missing, without reading them.
    fn known_rows(&self, sample: &Sample, part: &Source) -> usize {
        let last_column_is_moe = self.columns.is_moe.last() == Some(&true);
        if last_column_is_moe { sample.routed_until.saturating_sub(part.origin()) } else { 0 }
    }

    /// Whether the MoE layers hold nothing but zeros, in every row that a sample of this many tokens needs.
    #[cold]
    fn is_all_zeros(&self, sample: &Sample, tokens: usize) -> Result<bool> {
        let mut ids = filled_vec(0, self.shape.row_ids())?;
        for part in &sample.parts {
            for row in 0..needed_rows(part, tokens) {
                self.read_whole_row(part, row, &mut ids)?;
                if !self.columns.cells(&ids).all(|(_, cell)| self.columns.is_uncaptured(cell)) {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// Sets `mask` for a shard without layers, so that every pipeline stage gets the same mask.
    pub(super) fn mark_by_probing(&self, mask: &mut [u8]) -> Result<()> {
        let mut probe = Probe::new(self)?;
        for Transfer { sample, source, rows, destination } in self.transfers(0..mask.len()) {
            let mask = &mut mask[destination..][..rows.len()];
            mask.fill(1);
            let unknown = self.known_rows(sample, source).clamp(rows.start, rows.end)..rows.end;
            probe.visit_absent_rows(source, unknown, |row| {
                mask[row - rows.start] = 0;
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Reads every column of one row, and returns whether the row is real.
    pub(super) fn read_whole_row(&self, source: &Source, row: usize, out: &mut [i16]) -> Result<bool> {
        BlockReader::new(source, Some(&self.lenient))?.read(row * out.len(), out)?;
        Ok(!self.columns.is_absent(out))
    }
}

/// How many rows of `part` belong to tokens before the sample's last, which needs no row.
fn needed_rows(part: &Source, tokens: usize) -> usize {
    tokens.saturating_sub(1 + part.origin()).min(part.real_rows())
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
