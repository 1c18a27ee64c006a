//! Finds content that no router produces.

use std::ops::Range;

use super::dense::routed_dense_layers;
use super::stuck::{EqualRuns, same_row, shortest_stuck_run};
use crate::arch::CellCheck;
use crate::decode::read::BlockReader;
use crate::model::columns::{Columns, repeated_id};
use crate::model::fallible::{filled_vec, try_push};
use crate::model::ids::MISSING;
use crate::{Layout, Result, Shape, Source, Storage};

/// The Python package names the kinds by these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Repeated = 0,
    OutOfRange = 1,
    HalfMissing = 2,
    Uncaptured = 3,
    Stuck = 4,
    NotDense = 5,
}

/// The kinds that one cell can have.
const CELL_KINDS: [Kind; 4] = [Kind::Repeated, Kind::OutOfRange, Kind::HalfMissing, Kind::Uncaptured];
/// About as many ids as the reader returns at a time.
const BLOCK_IDS: usize = 6 << 10;

impl Kind {
    fn bit(self) -> u8 {
        1 << self as u8
    }
}

#[derive(Debug)]
pub struct Problem {
    pub kind: Kind,
    pub positions: Range<usize>,
    /// `None` if every MoE layer has the problem.
    pub layer: Option<u32>,
}

#[derive(Default)]
pub struct Findings {
    /// Cells of MoE layers that are neither missing nor uncaptured.
    pub covered: usize,
    pub problems: Vec<Problem>,
}

impl Findings {
    /// The problems as int64 rows of kind, start, end and layer, where -1 is every layer.
    pub fn table(&self) -> Result<Storage> {
        let mut storage = Storage::new(self.problems.len() * size_of::<[i64; 4]>())?;
        let rows: &mut [[i64; 4]] = bytemuck::cast_slice_mut(storage.bytes_mut());
        for (row, Problem { kind, positions, layer }) in rows.iter_mut().zip(&self.problems) {
            *row = [*kind as i64, positions.start as i64, positions.end as i64, layer.map_or(-1, i64::from)];
        }
        Ok(storage)
    }
}

pub fn check(source: &Source, layout: &Layout) -> Result<Findings> {
    let checker = Checker::new(source, layout)?;
    // An id out of range is a finding here, not an error.
    let lenient = layout.with_any_expert();
    let reader = BlockReader::new(source, Some(&lenient))?;
    let (mut all, mut equal) = (Findings::default(), EqualRuns::default());
    for (mut part, runs) in reader.map_tasks(source.real_rows(), |rows| checker.check_rows(&reader, rows))? {
        all.covered += part.covered;
        all.problems.try_reserve(part.problems.len())?;
        all.problems.append(&mut part.problems);
        runs.into_runs().try_for_each(|run| equal.add(run, checker.stuck_from))?;
    }
    merge_runs(&mut all.problems);
    for positions in equal.into_runs().filter(|run| run.len() >= checker.stuck_from) {
        try_push(&mut all.problems, Problem { kind: Kind::Stuck, positions, layer: None })?;
    }
    for layer in routed_dense_layers(&reader, layout, &checker.columns)? {
        let positions = source.origin()..source.origin() + source.real_rows();
        try_push(&mut all.problems, Problem { kind: Kind::NotDense, positions, layer: Some(layer as u32) })?;
    }
    all.problems.sort_unstable_by_key(|problem| (problem.positions.start, problem.layer, problem.kind));
    Ok(all)
}

/// Joins the problems of one kind and layer that follow one another.
fn merge_runs(problems: &mut Vec<Problem>) {
    problems.sort_unstable_by_key(|problem| (problem.kind, problem.layer, problem.positions.start));
    problems.dedup_by(|next, run| {
        let continues = (next.kind, next.layer, next.positions.start) == (run.kind, run.layer, run.positions.end);
        if continues {
            run.positions.end = next.positions.end;
        }
        continues
    });
}

struct Checker<'a> {
    layout: &'a Layout,
    shape: Shape,
    columns: Columns,
    clean: CellCheck,
    /// The length from which a run of equal rows is a problem.
    stuck_from: usize,
}

impl<'a> Checker<'a> {
    fn new(source: &Source, layout: &'a Layout) -> Result<Self> {
        let (shape, columns) = (source.shape, Columns::new(&source.field, source.shape, Some(layout))?);
        let block_rows = (BLOCK_IDS / shape.row_ids()).min(shape.rows()).max(1);
        let clean = CellCheck::new(columns.is_moe.iter().copied(), block_rows, shape.top_k(), layout.num_experts())?;
        Ok(Self { layout, shape, columns, clean, stuck_from: shortest_stuck_run(layout).unwrap_or(usize::MAX) })
    }

    fn check_rows(&self, reader: &BlockReader<'_>, rows: Range<usize>) -> Result<(Findings, EqualRuns)> {
        let row_ids = self.shape.row_ids();
        let (mut found, mut equal) = (Findings::default(), EqualRuns::default());
        let mut faults = filled_vec(0, self.shape.layers())?;
        // The row before the block. Before the first row, no valid row equals it.
        let mut before = filled_vec(MISSING, row_ids)?;
        if rows.start > 0 {
            reader.read((rows.start - 1) * row_ids, &mut before)?;
        }
        reader.visit_blocks(rows, |first_row, ids| {
            let (cells_are_valid, mut previous) = (self.clean.passes(ids), before.as_slice());
            if cells_are_valid {
                found.covered += ids.len() / row_ids * self.layout.moe_layers().len();
            }
            for (position, row) in (reader.origin + first_row..).zip(ids.chunks_exact(row_ids)) {
                let is_valid = cells_are_valid || self.check_row(position, row, &mut faults, &mut found)?;
                if is_valid && same_row(&self.columns, previous, row) {
                    equal.add(position - 1..position + 1, self.stuck_from)?;
                }
                previous = row;
            }
            before.copy_from_slice(&ids[ids.len() - row_ids..]);
            Ok(())
        })?;
        merge_runs(&mut found.problems);
        Ok((found, equal))
    }

    /// Reports the row's problems, and returns whether it is real and has none. `faults` is scratch space.
    fn check_row(&self, position: usize, row: &[i16], faults: &mut [u8], found: &mut Findings) -> Result<bool> {
        if self.columns.is_missing(row) {
            return Ok(false);
        }
        let (mut in_some, mut in_all) = (0, u8::MAX);
        for (column, cell) in self.columns.cells(row) {
            faults[column] = self.faults_of(cell);
            (in_some, in_all) = (in_some | faults[column], in_all & faults[column]);
            found.covered += usize::from(faults[column] & (Kind::Uncaptured.bit() | Kind::HalfMissing.bit()) == 0);
        }
        for kind in CELL_KINDS.into_iter().filter(|kind| in_some & kind.bit() != 0) {
            let mut report =
                |layer| try_push(&mut found.problems, Problem { kind, positions: position..position + 1, layer });
            if in_all & kind.bit() != 0 && (self.layout.moe_layers().len() > 1 || kind == Kind::Uncaptured) {
                report(None)?;
                continue;
            }
            for column in (0..faults.len()).filter(|&column| faults[column] & kind.bit() != 0) {
                report(Some(self.layout.layer_of(self.shape, column) as u32))?;
            }
        }
        Ok(in_some == 0)
    }

    /// A bit for each kind of problem that the cell has.
    fn faults_of(&self, cell: &[i16]) -> u8 {
        if self.columns.is_uncaptured(cell) {
            return Kind::Uncaptured.bit();
        }
        let is_out_of_range = cell.iter().any(|&id| i32::from(id) >= self.layout.num_experts() as i32);
        (Kind::HalfMissing.bit() * u8::from(cell.contains(&MISSING)))
            | (Kind::OutOfRange.bit() * u8::from(is_out_of_range))
            | (Kind::Repeated.bit() * u8::from(repeated_id(cell).is_some()))
    }
}
