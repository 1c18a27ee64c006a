//! Finds content that no router produces.

use std::ops::Range;

use crate::arch::is_clean;
use crate::decode::read::BlockReader;
use crate::model::columns::Columns;
use crate::model::fallible::{filled_vec, try_push};
use crate::model::ids::MISSING;
use crate::{Layout, Result, Shape, Source};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Repeated,
    OutOfRange,
    HalfMissing,
    Uncaptured,
}

const KINDS: [Kind; 4] = [Kind::Repeated, Kind::OutOfRange, Kind::HalfMissing, Kind::Uncaptured];

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Repeated => "repeated",
            Self::OutOfRange => "out_of_range",
            Self::HalfMissing => "half_missing",
            Self::Uncaptured => "uncaptured",
        }
    }
}

#[derive(Debug)]
pub struct Problem {
    pub kind: Kind,
    pub positions: Range<usize>,
    /// `None` if every MoE layer has the problem.
    pub layer: Option<usize>,
}

#[derive(Default)]
pub struct Findings {
    /// Rows that are neither missing nor uncaptured.
    pub covered: usize,
    pub problems: Vec<Problem>,
}

pub fn check(source: &Source, layout: &Layout) -> Result<Findings> {
    let checker = Checker::new(source, layout)?;
    // Read without the layout: an id out of its range is a finding here, not an error.
    let reader = BlockReader::new(source, None)?;
    let mut all = Findings::default();
    for mut part in reader.map_tasks(source.real_rows(), |rows| checker.check_rows(&reader, rows))? {
        all.covered += part.covered;
        all.problems.try_reserve(part.problems.len())?;
        all.problems.append(&mut part.problems);
    }
    merge_runs(&mut all.problems);
    Ok(all)
}

fn merge_runs(problems: &mut Vec<Problem>) {
    problems.sort_unstable_by_key(|problem| (problem.kind, problem.layer, problem.positions.start));
    problems.dedup_by(|next, run| {
        let continues = (next.kind, next.layer, next.positions.start) == (run.kind, run.layer, run.positions.end);
        if continues {
            run.positions.end = next.positions.end;
        }
        continues
    });
    problems.sort_unstable_by_key(|problem| (problem.positions.start, problem.layer, problem.kind));
}

struct Checker<'a> {
    layout: &'a Layout,
    shape: Shape,
    columns: Columns,
    moe_layers: usize,
    /// For each id of a row, how many follow it in its layer. Zero throughout a dense layer.
    followers: Vec<u16>,
}

impl<'a> Checker<'a> {
    fn new(source: &Source, layout: &'a Layout) -> Result<Self> {
        let (shape, columns) = (source.shape, Columns::new(&source.field, source.shape, Some(layout))?);
        let mut followers = filled_vec(0, shape.row_ids())?;
        for (cell, _) in followers.chunks_mut(shape.top_k()).zip(&columns.is_moe).filter(|(_, is_moe)| **is_moe) {
            cell.iter_mut().rev().zip(0..).for_each(|(slot, count)| *slot = count);
        }
        let moe_layers = columns.is_moe.iter().filter(|&&is_moe| is_moe).count();
        Ok(Self { layout, shape, columns, moe_layers, followers })
    }

    fn check_rows(&self, reader: &BlockReader<'_>, rows: Range<usize>) -> Result<Findings> {
        let (row_ids, top_k) = (self.shape.row_ids(), self.shape.top_k());
        let mut found = Findings::default();
        let mut followers = Vec::new();
        reader.visit_blocks(rows, |first_row, ids| {
            while followers.len() < ids.len() {
                followers.try_reserve(row_ids)?;
                followers.extend_from_slice(&self.followers);
            }
            if is_clean(ids, &followers, top_k, self.layout.num_experts() as u16) {
                found.covered += ids.len() / row_ids;
                return Ok(());
            }
            (reader.origin + first_row..)
                .zip(ids.chunks_exact(row_ids))
                .try_for_each(|(position, row)| self.check_row(position, row, &mut found))
        })?;
        merge_runs(&mut found.problems);
        Ok(found)
    }

    fn check_row(&self, position: usize, row: &[i16], found: &mut Findings) -> Result<()> {
        if self.columns.is_missing(row) {
            return Ok(());
        }
        found.covered += 1;
        for kind in KINDS {
            let faulty = || self.columns.cells(row).filter(|(_, cell)| self.has(kind, cell));
            let mut report =
                |layer| try_push(&mut found.problems, Problem { kind, positions: position..position + 1, layer });
            match faulty().count() {
                0 => {}
                count if count == self.moe_layers && (count > 1 || kind == Kind::Uncaptured) => {
                    report(None)?;
                    found.covered -= usize::from(kind == Kind::Uncaptured);
                }
                _ => faulty().try_for_each(|(column, _)| report(Some(self.layout.layer_of(self.shape, column))))?,
            }
        }
        Ok(())
    }

    fn has(&self, kind: Kind, cell: &[i16]) -> bool {
        match kind {
            // With one expert per token, a zero cannot be told from expert 0.
            Kind::Uncaptured => cell.len() > 1 && cell.iter().all(|&id| id == 0),
            Kind::HalfMissing => cell.contains(&MISSING),
            Kind::OutOfRange => cell.iter().any(|&id| i32::from(id) >= self.layout.num_experts() as i32),
            Kind::Repeated => {
                !self.has(Kind::Uncaptured, cell)
                    && (1..cell.len()).any(|slot| cell[slot] != MISSING && cell[..slot].contains(&cell[slot]))
            }
        }
    }
}
