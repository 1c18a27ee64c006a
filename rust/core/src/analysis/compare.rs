//! Compares two routings at the positions that both hold. A row that is all zeros or all -1 is not real.

use std::ops::Range;

use super::is_wanted;
use crate::decode::read::BlockReader;
use crate::model::columns::Columns;
use crate::model::fallible::{filled_vec, try_push};
use crate::{Layout, Result, Source};

#[derive(Default)]
pub struct Comparison {
    /// Positions at which both have a real row.
    pub compared: usize,
    /// Those of them at which some layer's set of experts differs.
    pub changed: usize,
    pub first_changed: Option<usize>,
    pub changed_per_layer: Vec<usize>,
    /// Over all compared routers, the experts that one side chose and the other did not.
    pub replaced: usize,
    /// The layers that have a router. Without a layout, those that are not blank in every compared row.
    pub routers: usize,
    /// Positions at which only `b` has a real row.
    pub only_in_b: Vec<Range<usize>>,
    /// Positions at which `b` has a real row that is not `a`'s, id for id.
    pub other_in_b: Vec<Range<usize>>,
}

pub fn compare(a: &Source, b: &Source, layout: Option<&Layout>, wanted: Option<&[u8]>) -> Result<Comparison> {
    a.check_same_columns(b)?;
    let (shape, columns) = (a.shape, Columns::new(&a.field, a.shape, layout)?);
    let layer_of = |column| layout.map_or(column, |layout| layout.layer_of(shape, column));
    let changed_per_layer = filled_vec(0, layout.map_or(shape.layers(), Layout::layers))?;
    let mut found = Comparison { changed_per_layer, ..Comparison::default() };
    let start = a.origin().max(b.origin());
    let end = (a.origin() + a.real_rows()).min(b.origin() + b.real_rows()).max(start);

    let lenient = layout.filter(|_| start < end).map(Layout::with_any_expert);
    let (reader_b, row_ids) = (BlockReader::new(b, lenient.as_ref())?, shape.row_ids());
    let (mut block_b, mut always_blank) = (Vec::new(), Vec::new());
    if layout.is_none() && start < end {
        always_blank.try_reserve_exact(shape.layers())?;
        always_blank.extend(0..shape.layers());
    }
    BlockReader::new(a, lenient.as_ref())?.visit_blocks(
        start - a.origin()..end - a.origin(),
        |first_row, block_a| {
            if block_b.len() != block_a.len() {
                block_b = filled_vec(0, block_a.len())?;
            }
            let first = a.origin() + first_row;
            reader_b.read((first - b.origin()) * row_ids, &mut block_b)?;
            let rows = block_a.chunks_exact(row_ids).zip(block_b.chunks_exact(row_ids));
            for (position, (row_a, row_b)) in (first..).zip(rows) {
                if columns.is_absent(row_b) || !is_wanted(wanted, position) {
                    continue;
                }
                let identical = row_a == row_b;
                if !identical {
                    extend(&mut found.other_in_b, position)?;
                }
                if columns.is_absent(row_a) {
                    extend(&mut found.only_in_b, position)?;
                    continue;
                }
                found.compared += 1;
                always_blank.retain(|column| {
                    [row_a, row_b].iter().all(|row| columns.is_blank(&row[column * shape.top_k()..][..shape.top_k()]))
                });
                if identical {
                    continue;
                }
                let mut changed = false;
                for ((column, cell_a), (_, cell_b)) in columns.cells(row_a).zip(columns.cells(row_b)) {
                    let replaced = replaced_experts(cell_a, cell_b);
                    if replaced > 0 {
                        found.replaced += replaced;
                        found.changed_per_layer[layer_of(column)] += 1;
                        changed = true;
                    }
                }
                if changed {
                    found.changed += 1;
                    found.first_changed.get_or_insert(position);
                }
            }
            Ok(())
        },
    )?;
    found.routers = layout.map_or(shape.layers() - always_blank.len(), |layout| layout.moe_layers().len());
    Ok(found)
}

fn replaced_experts(a: &[i16], b: &[i16]) -> usize {
    let only_in = |cell: &[i16], other: &[i16]| cell.iter().filter(|id| !other.contains(id)).count();
    // The two counts differ only if a cell repeats an id.
    if a == b { 0 } else { only_in(a, b).max(only_in(b, a)) }
}

fn extend(ranges: &mut Vec<Range<usize>>, position: usize) -> Result<()> {
    match ranges.last_mut() {
        Some(last) if last.end == position => last.end += 1,
        _ => try_push(ranges, position..position + 1)?,
    }
    Ok(())
}
