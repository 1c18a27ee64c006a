//! Copies the chosen layers into `[layers, rows, top_k]`.
//!
//! The work is done in *tiles* of a few rows. A tile within one sample can be read in place. Any other is first
//! gathered into scratch memory. Then its cells are checked, and transposed into the layers.

use std::ops::Range;

use super::BatchPlan;
use super::by_token::{check_fits, half_missing, invalid};
use super::gather::Gather;
use super::plan::Transfer;
use crate::arch::{MIN_TILE_ROWS, Spread, Target, Tile, prefetch};
use crate::decode::read::BlockReader;
use crate::model::columns::repeated_id;
use crate::model::fallible::filled_vec;
use crate::model::ids::{Id, MISSING};
use crate::model::layout::LayerKind;
use crate::runtime::threads::{TASK_BYTES, Workers};
use crate::wire::source::Encoding;
use crate::{IdType, Result};

/// Larger outputs get non-temporal stores. Ordinary ones are slow when they go to many layers in turn, and the
/// output need not be in cache, since it goes to a device next.
const BYPASS_CACHE_FROM: usize = 128 << 10;

impl BatchPlan {
    /// Writes the rows that the sources hold, and sets `mask` for those that are real.
    pub(super) fn copy_by_layer<D: Id>(&self, ids: &mut [D], mask: &mut [u8]) -> Result<()> {
        if ids.is_empty() {
            return self.mark_by_probing(mask);
        }
        let (top_k, workers) = (self.shape.top_k(), Workers::new(None, size_of_val(ids)));
        let (gather, bypass_cache) = (Gather::new(self.shape, &self.kept)?, size_of_val(ids) >= BYPASS_CACHE_FROM);
        let experts = (self.options.layout.num_experts() as i128).min(D::MAX.into() + 1) as usize;
        let spread = Spread::new(self.kept.len(), gather.width, top_k, experts)?;
        let tile_rows = spread.tile_rows.min(mask.len());
        // With a `width`, the samples take turns row by row, so no tile lies within one.
        let has_long_runs = self.geometry.runs().iter().any(|run| !run.is_padding && run.rows >= MIN_TILE_ROWS);
        let in_place_rows = spread.tile_rows_in_place(self.shape.row_ids()).filter(|_| has_long_runs);
        let rows_ahead = in_place_rows.unwrap_or(tile_rows);
        let task_rows = (4 * TASK_BYTES / (self.row_ids() * size_of::<D>())).max(1).next_multiple_of(rows_ahead);

        let mut parts = parts_by_task(ids, mask.len() * top_k, task_rows * top_k)?;
        let tasks = parts.chunks_mut(self.kept.len()).zip(mask.chunks_mut(task_rows)).enumerate();
        workers.run(tasks, |(task, (layers, mask))| -> Result<()> {
            let (mut gathered, mut upcoming) = (Vec::new(), Vec::new());
            let (mut as_sent, mut picked) = (Vec::new(), Vec::new());
            let (task_start, task_end) = (task * task_rows, task * task_rows + mask.len());
            // Prefetching runs `rows_ahead` rows ahead of reading. It gets that lead here, and each tile keeps it.
            let ahead_of = |row: usize| task_end.min(row + rows_ahead);
            self.list_cache_lines(&gather, task_start..ahead_of(task_start), &mut upcoming)?;
            upcoming.iter().copied().for_each(prefetch);

            let mut end = task_start;
            while end < task_end {
                let (first, width) = (end, self.shape.row_ids());
                let in_place = in_place_rows.and_then(|_| self.rows_in_place(first..ahead_of(first)));
                end = in_place.map_or(task_end.min(first + tile_rows), |ids| first + ids.len() / width);
                let rows = first - task_start..end - task_start;
                let mask = &mut mask[rows.clone()];
                let tile = if let Some(ids) = in_place {
                    mask.fill(1);
                    Tile { ids, width, starts: &gather.starts_in_source, top_k }
                } else {
                    if gathered.is_empty() {
                        gathered = filled_vec(0, tile_rows * gather.width)?;
                    }
                    if !self.gather_tile(&gather, first, mask, &mut gathered, &mut as_sent)? {
                        continue;
                    }
                    Tile { ids: &gathered, width: gather.width, starts: &gather.starts, top_k }
                };
                self.list_cache_lines(&gather, ahead_of(first)..ahead_of(end), &mut upcoming)?;
                let target =
                    Target { layers, ids: rows.start * top_k..rows.end * top_k, bypass_cache, upcoming: &upcoming };
                if !spread.write(tile, &mut picked, target)? {
                    self.check_tile::<D>(first, tile, mask)?;
                }
            }
            Ok(())
        })
    }

    /// The source's own ids for the first of these rows of the output, and as many more as follow it there. `None`
    /// if they are too few for a tile, or are not int16 in memory that cannot change.
    fn rows_in_place(&self, output_rows: Range<usize>) -> Option<&[i16]> {
        let Transfer { source, rows, destination, .. } = self.transfers(output_rows.clone()).next()?;
        let is_plain = source.id_type == IdType::I16 && matches!(source.encoding, Encoding::Raw);
        let is_a_tile = destination == output_rows.start && rows.len() >= MIN_TILE_ROWS;
        let bytes = source.memory.stable().filter(|_| is_plain && is_a_tile)?;
        let (ids, row_ids) = (bytemuck::try_cast_slice(bytes).ok()?, self.shape.row_ids());
        Some(&ids[rows.start * row_ids..rows.end * row_ids])
    }

    /// Fills `lines` with the cache lines of the sources that these rows of the output are read from.
    fn list_cache_lines(&self, gather: &Gather, output_rows: Range<usize>, lines: &mut Vec<usize>) -> Result<()> {
        lines.clear();
        self.transfers(output_rows).try_for_each(|next| gather.list_cache_lines(next.source, next.rows, lines))
    }

    /// Copies the output's rows from `first` on into `tile`, and sets `mask` for those that a source holds. Returns
    /// false if there are none.
    fn gather_tile(
        &self,
        gather: &Gather,
        first: usize,
        mask: &mut [u8],
        tile: &mut [i16],
        scratch: &mut Vec<u64>,
    ) -> Result<bool> {
        let (width, mut held) = (gather.width, 0);
        for Transfer { source, rows, destination, .. } in self.transfers(first..first + mask.len()) {
            gather.read(
                source,
                rows.start,
                &mut tile[(destination - first) * width..][..rows.len() * width],
                scratch,
            )?;
            mask[destination - first..][..rows.len()].fill(1);
            held += rows.len();
        }
        let Some(real) = mask.iter().position(|&is_real| is_real == 1) else { return Ok(false) };
        // The other rows get filler later. Until then they copy a row that was read, so that they pass the check.
        if held * width < tile.len() {
            for row in (0..tile.len() / width).filter(|&row| mask.get(row) != Some(&1)) {
                tile.copy_within(real * width..(real + 1) * width, row * width);
            }
        }
        Ok(true)
    }

    /// Looks at each row of a tile that failed the quick check: it is real, missing, or an error.
    fn check_tile<D: Id>(&self, first: usize, tile: Tile<'_>, mask: &mut [u8]) -> Result<()> {
        let mut whole_row = filled_vec(0, self.shape.row_ids())?;
        for Transfer { source, rows, destination, .. } in self.transfers(first..first + mask.len()) {
            let reader = BlockReader::new(source, Some(&self.options.layout))?;
            for (row, index) in rows.zip(destination - first..) {
                let cell = |layer: usize| tile.cell(index, layer);
                let may_be_absent = (0..self.kept.len()).all(|layer| self.columns.is_blank(cell(layer)));
                if may_be_absent && !self.read_whole_row(source, row, &mut whole_row)? {
                    mask[index] = 0;
                    continue;
                }
                for (layer, &column) in self.kept.iter().enumerate() {
                    self.check_cell::<D>(&reader, row, column, cell(layer))?;
                }
            }
        }
        Ok(())
    }

    /// Checks that a router can take these ids, which are one column of a real row.
    pub(super) fn check_cell<D: Id>(
        &self,
        reader: &BlockReader<'_>,
        row: usize,
        column: usize,
        cell: &[i16],
    ) -> Result<()> {
        let experts = self.options.layout.num_experts() as i32;
        if let Some(slot) = cell.iter().position(|&id| !(MISSING.into()..experts).contains(&id.into())) {
            // Reading the id again raises the reader's error, which shows the id as it was sent.
            reader.read(row * self.shape.row_ids() + column * cell.len() + slot, &mut [0_i16])?;
            return Err(invalid(reader, row, column, "an id", "changed while it was read"));
        }
        if cell.contains(&MISSING) {
            return Err(half_missing(reader, row, column));
        }
        if self.columns.is_uncaptured(cell) && self.options.layout.kind_of(self.shape, column) == LayerKind::Hash {
            let fault = "is empty: the server did not record this hash layer. Leave it out of layers";
            return Err(invalid(reader, row, column, "the row", fault));
        }
        if let Some(id) = repeated_id(cell) {
            let fault = "is repeated: a router takes each expert at most once";
            return Err(invalid(reader, row, column, &format!("expert id {id}"), fault).got(id));
        }
        check_fits::<D>(reader, row, column, cell)
    }
}

/// Cuts each layer of `ids` into parts, and returns the first part of every layer, then the second, and so on.
fn parts_by_task<D>(ids: &mut [D], layer_ids: usize, part_ids: usize) -> Result<Vec<&mut [D]>> {
    let (layers, tasks) = (ids.len() / layer_ids, layer_ids.div_ceil(part_ids));
    let mut parts: Vec<&mut [D]> = Vec::new();
    parts.try_reserve_exact(layers * tasks)?;
    parts.resize_with(layers * tasks, Default::default);
    for (layer, ids) in ids.chunks_exact_mut(layer_ids).enumerate() {
        ids.chunks_mut(part_ids).enumerate().for_each(|(task, part)| parts[task * layers + layer] = part);
    }
    Ok(parts)
}
