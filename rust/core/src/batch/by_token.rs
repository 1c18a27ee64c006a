//! Copies whole rows into `[rows, layers, top_k]`.

use super::BatchPlan;
use super::plan::Transfer;
use crate::arch::{convert, extremes, widen_past_cache};
use crate::decode::read::BlockReader;
use crate::model::ids::{Id, MISSING};
use crate::runtime::storage::BEYOND_CACHE;
use crate::runtime::threads::{TASK_BYTES, Workers};
use crate::{Error, Result, error};

impl BatchPlan {
    /// Writes the rows that the sources hold, and sets `mask` for those that are real.
    pub(super) fn copy_by_token<D: Id>(&self, ids: &mut [D], mask: &mut [u8]) -> Result<()> {
        let (row_ids, workers) = (self.row_ids(), Workers::new(None, size_of_val(ids)));
        let task_rows = (4 * TASK_BYTES / (row_ids * size_of::<D>())).max(1);
        let keeps_all = self.kept.iter().copied().eq(0..self.shape.layers());
        let tasks = ids.chunks_mut(task_rows * row_ids).zip(mask.chunks_mut(task_rows)).enumerate();
        workers.run(tasks, |(task, (ids, mask))| {
            let first = task * task_rows;
            for Transfer { source, rows, destination, .. } in self.transfers(first..first + mask.len()) {
                let reader = BlockReader::new(source, Some(&self.options.layout))?;
                reader.visit_blocks(rows.clone(), |first_row, block| {
                    let (at, count) =
                        (destination - first + first_row - rows.start, block.len() / self.shape.row_ids());
                    self.mark_real_rows::<D>(&reader, first_row, block, &mut mask[at..][..count])?;
                    let out = &mut ids[at * row_ids..][..count * row_ids];
                    if !keeps_all {
                        self.store_kept_columns(block, out);
                    } else if self.size() >= BEYOND_CACHE {
                        widen_past_cache(block, out, source.address_of((first_row + count) * row_ids));
                    } else {
                        convert(block, out);
                    }
                    Ok(())
                })?;
            }
            Ok(())
        })
    }

    fn store_kept_columns<D: Id>(&self, block: &[i16], out: &mut [D]) {
        let top_k = self.shape.top_k();
        let mut done = 0;
        for neighbours in self.kept.chunk_by(|column, next| column + 1 == *next) {
            let (first, ids) = (neighbours[0] * top_k, neighbours.len() * top_k);
            for (row, out) in block.chunks_exact(self.shape.row_ids()).zip(out.chunks_exact_mut(self.row_ids())) {
                out[done..][..ids].iter_mut().zip(&row[first..]).for_each(|(slot, &id)| *slot = D::from_i16(id));
            }
            done += ids;
        }
    }

    /// `block` holds whole rows from `first_row` on, whose ids the reader has checked against the layout.
    fn mark_real_rows<D: Id>(
        &self,
        reader: &BlockReader<'_>,
        first_row: usize,
        block: &[i16],
        mask: &mut [u8],
    ) -> Result<()> {
        let (top_k, (lowest, highest)) = (self.shape.top_k(), extremes(block));
        let needs_a_closer_look = lowest == MISSING || !fits::<D>(highest);
        for (index, (row, is_real)) in (first_row..).zip(block.chunks_exact(self.shape.row_ids()).zip(mask)) {
            if self.columns.is_absent(row) {
                continue;
            }
            *is_real = 1;
            if needs_a_closer_look {
                if let Some((column, _)) = self.columns.cells(row).find(|(_, cell)| cell.contains(&MISSING)) {
                    return Err(half_missing(reader, index, column));
                }
                for &column in &self.kept {
                    check_fits::<D>(reader, index, column, &row[column * top_k..][..top_k])?;
                }
            }
        }
        Ok(())
    }
}

fn fits<D: Id>(id: i16) -> bool {
    (D::MIN.into()..=D::MAX.into()).contains(&id.into())
}

/// Checks that `D` can hold the ids of one column of one row.
pub(super) fn check_fits<D: Id>(reader: &BlockReader<'_>, row: usize, column: usize, cell: &[i16]) -> Result<()> {
    let Some(&id) = cell.iter().find(|&&id| !fits::<D>(id)) else { return Ok(()) };
    let fault = format!("does not fit {}", D::TYPE.name());
    Err(invalid(reader, row, column, &format!("expert id {id}"), &fault).got(id).remedy("wider_dtype"))
}

pub(super) fn half_missing(reader: &BlockReader<'_>, row: usize, column: usize) -> Error {
    invalid(reader, row, column, "the row", "is half missing: expected -1 in all of its ids or in none")
}

/// Says that `what`, in one column of one row of the reader's source, has a `fault`.
#[cold]
pub(super) fn invalid(reader: &BlockReader<'_>, row: usize, column: usize, what: &str, fault: &str) -> Error {
    let (field, shape) = (&reader.source.field, reader.source.shape);
    let index = row * shape.row_ids() + column * shape.top_k();
    error!(
        Invalid { field: field, position: reader.position_of(index) },
        "{field}: {what} at {} {fault}",
        reader.place_of(index)
    )
}
