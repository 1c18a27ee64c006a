//! Finds one row that repeats from token to token, as from a capture buffer that was never refreshed.

use std::ops::Range;

use crate::model::columns::Columns;
use crate::model::fallible::try_push;
use crate::{Layout, Result};

/// The shortest run of equal rows that chance does not explain, or `None` if chance explains any. The fewer ids a
/// row has, the longer it repeats by chance.
/// docs/command.md has the measurements behind these numbers.
pub fn shortest_stuck_run(layout: &Layout) -> Option<usize> {
    match layout.moe_layers().len() * layout.top_k() {
        _ if layout.top_k() == layout.num_experts() => None,
        1 => None,
        2..8 => Some(64),
        _ => Some(32),
    }
}

/// The positions of runs of equal rows. Runs must be added in order.
#[derive(Default)]
pub struct EqualRuns(Vec<Range<usize>>);

impl EqualRuns {
    /// Records that the rows of `run` are equal. Earlier runs that turn out to be short are dropped,
    /// except the first, which may continue rows that another thread saw.
    pub fn add(&mut self, run: Range<usize>, shortest: usize) -> Result<()> {
        match self.0.as_mut_slice() {
            [.., last] if last.end > run.start => last.end = run.end,
            [_, .., last] if last.len() < shortest => *last = run,
            _ => try_push(&mut self.0, run)?,
        }
        Ok(())
    }

    pub fn into_runs(self) -> impl Iterator<Item = Range<usize>> {
        self.0.into_iter()
    }
}

#[inline]
pub fn same_row(columns: &Columns, a: &[i16], b: &[i16]) -> bool {
    // Three ids tell nearly all rows apart. One alone is equal so often that the branch on it would mispredict.
    columns.probes.iter().fold(0, |differs, &index| differs | (a[index] ^ b[index])) == 0
        && columns.cells(a).eq(columns.cells(b))
}
