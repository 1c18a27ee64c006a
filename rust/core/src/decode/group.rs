//! Assembles the choices of a reply as consecutive parts, so that rows which several of them hold become one part.
//!
//! Reading the reply has already put equal rows in the same memory (see [`super::prefix`]). So no ids are compared
//! here, only addresses.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use super::assemble::{SourceRows, assemble_part};
use super::read::BlockReader;
use crate::{DecodePlan, Options, Result, Routing};

#[derive(Default)]
pub struct Group {
    pub parts: Vec<Routing>,
    /// For each plan, the indices of its parts, in order.
    pub parts_of: Vec<Vec<usize>>,
}

/// Rows of a plan that are contiguous in decoded memory.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Run {
    addresses: Range<usize>,
    /// The rows' indices in the plan.
    rows: Range<usize>,
    /// The plan's start, layers and top_k, which the plans that share a part must have in common too.
    frame: (usize, usize, usize),
}

pub fn assemble_group(plans: &[DecodePlan<'_>], options: &Options) -> Result<Group> {
    // Runs are cut wherever another one begins or ends, so that any two are either equal or do not overlap.
    let runs: Vec<Vec<Run>> = plans.iter().map(|plan| decoded_runs(plan, options)).collect();
    let cuts: BTreeSet<usize> =
        runs.iter().flatten().flat_map(|run| [run.addresses.start, run.addresses.end]).collect();
    let runs: Vec<Vec<Run>> = runs.iter().map(|runs| runs.iter().flat_map(|run| cut(run, &cuts)).collect()).collect();
    let mut holders = HashMap::<&Run, usize>::new();
    runs.iter().flatten().for_each(|run| *holders.entry(run).or_default() += 1);

    let (mut group, mut part_of_run) = (Group::default(), HashMap::new());
    for (plan, runs) in plans.iter().zip(&runs) {
        plan.check(options)?;
        let (mut parts, mut done) = (Vec::new(), 0);
        for run in runs.iter().filter(|run| holders[run] > 1) {
            if done < run.rows.start {
                parts.push(group.add(plan, done..run.rows.start, options)?);
            }
            if !part_of_run.contains_key(run) {
                part_of_run.insert(run, group.add(plan, run.rows.clone(), options)?);
            }
            parts.push(part_of_run[run]);
            done = run.rows.end;
        }
        if done < plan.rows || parts.is_empty() {
            parts.push(group.add(plan, done..plan.rows, options)?);
        }
        group.parts_of.push(parts);
    }
    Ok(group)
}

impl Group {
    /// Assembles some rows of a plan as a new part, and returns its index.
    fn add(&mut self, plan: &DecodePlan<'_>, rows: Range<usize>, options: &Options) -> Result<usize> {
        // Filler may repeat the row before it. So a part of nothing but filler is made with that row, and then cut.
        let extra = usize::from(rows.start > 0 && rows.start == plan.rows - plan.padding);
        let mut part = assemble_part(&plan.slice(rows.start - extra..rows.end), options)?;
        part.storage = part.storage.starting_at(extra * part.shape.row_ids() * part.dtype.width());
        (part.shape, part.start) = (part.shape.with_rows(rows.len())?, part.start + extra);
        self.parts.push(part);
        Ok(self.parts.len() - 1)
    }
}

/// Leaves out the rows that are missing, or that have not been decoded.
fn decoded_runs(plan: &DecodePlan<'_>, options: &Options) -> Vec<Run> {
    let (_, layers, top_k) = plan.row_shape.dims();
    let (row_ids, frame) = (plan.row_shape.row_ids(), (plan.start, layers, top_k));
    let (row_bytes, mut runs, mut first_row) = (row_ids * options.dtype.width(), Vec::new(), 0);
    for SourceRows { source, rows } in &plan.pieces {
        let reader = source.and_then(|source| BlockReader::new(source, options.layout.as_ref()).ok());
        if let Some(ids) = reader.and_then(|reader| reader.checked_ids(options.dtype, rows.end * row_ids)) {
            let mut row = first_row;
            for slice in ids.slices(rows.start * row_bytes..rows.end * row_bytes) {
                let (address, count) = (slice.as_ptr().addr(), slice.len() / row_bytes);
                runs.push(Run { addresses: address..address + slice.len(), rows: row..row + count, frame });
                row += count;
            }
        }
        first_row += rows.len();
    }
    runs
}

fn cut(run: &Run, cuts: &BTreeSet<usize>) -> Vec<Run> {
    let Run { addresses, rows, frame } = run;
    let row_at = |address: usize| rows.start + (address - addresses.start) / (addresses.len() / rows.len());
    let points: Vec<usize> = cuts.range(addresses.start..=addresses.end).copied().collect();
    let piece =
        |ends: &[usize]| Run { addresses: ends[0]..ends[1], rows: row_at(ends[0])..row_at(ends[1]), frame: *frame };
    points.windows(2).map(piece).collect()
}
