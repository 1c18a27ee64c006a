//! Copies the chosen layers into `[layers, rows, top_k]`.
//!
//! The work goes by *tiles* of a few rows, which stay in the first-level cache while they are gathered
//! from the sources, checked, and spread over the layers.

use std::ops::Range;

use super::BatchPlan;
use super::by_token::{check_fits, half_missing, invalid};
use super::gather::Gather;
use super::plan::Transfer;
use crate::arch::{Spread, Target, Tile};
use crate::decode::read::BlockReader;
use crate::model::columns::repeated_id;
use crate::model::fallible::filled_vec;
use crate::model::ids::{Id, MISSING};
use crate::model::layout::LayerKind;
use crate::runtime::threads::{TASK_BYTES, Workers, ranges};
use crate::wire::source::Encoding;
use crate::{IdType, Result};

/// A tile has about this many ids, but at least `MIN_TILE_ROWS`, so that each layer gets many whole cache lines.
const TILE_IDS: usize = 6 << 10;
const MIN_TILE_ROWS: usize = 32;
/// Ordinary stores are slow when they go to many layers in turn, and a shard's next reader is a device.
const BYPASS_CACHE_FROM: usize = 128 << 10;

impl BatchPlan {
    /// Writes the rows that the sources hold, and sets `mask` for those that are real.
    pub(super) fn copy_by_layer<D: Id>(&self, ids: &mut [D], mask: &mut [u8]) -> Result<()> {
        if ids.is_empty() {
            return self.mark_by_probing(mask);
        }
        // Each id is both read and written, and neither in order.
        let (top_k, workers) = (self.shape.top_k(), Workers::new(None, 2 * size_of_val(ids)));
        let (gather, bypass_cache) = (Gather::new(self.shape, &self.kept)?, size_of_val(ids) >= BYPASS_CACHE_FROM);
        let tile_rows = (TILE_IDS / gather.width.max(self.row_ids())).max(1).next_multiple_of(MIN_TILE_ROWS);
        let tile_rows = tile_rows.min(mask.len());
        let task_rows = (2 * TASK_BYTES / (self.row_ids() * size_of::<D>())).max(1).next_multiple_of(tile_rows);
        let experts = (self.options.layout.num_experts() as i128).min(D::MAX.into() + 1) as usize;
        let spread = Spread::new(tile_rows * self.kept.len(), top_k, experts)?;

        let mut parts = parts_by_task(ids, mask.len() * top_k, task_rows * top_k)?;
        let tasks = parts.chunks_mut(self.kept.len()).zip(mask.chunks_mut(task_rows)).enumerate();
        workers.run(tasks, |(task, (layers, mask))| -> Result<()> {
            let (mut gathered, mut as_sent, mut picked) = (Vec::new(), Vec::new(), Vec::new());
            let mut upcoming = Vec::new();
            upcoming.try_reserve_exact(tile_rows * gather.spans())?;
            for rows in ranges(0..mask.len(), tile_rows) {
                let (first, mask) = (task * task_rows + rows.start, &mut mask[rows.clone()]);
                let tile = if let Some(ids) = self.rows_in_place(first..first + mask.len()) {
                    mask.fill(1);
                    Tile { ids, width: self.shape.row_ids(), starts: &gather.starts_in_source, top_k }
                } else {
                    if gathered.is_empty() {
                        gathered = filled_vec(0, tile_rows * gather.width)?;
                    }
                    if !self.gather_tile(&gather, first, mask, &mut gathered, &mut as_sent)? {
                        continue;
                    }
                    Tile { ids: &gathered, width: gather.width, starts: &gather.starts, top_k }
                };
                upcoming.clear();
                for next in self.transfers(first + tile_rows..first + 2 * tile_rows) {
                    gather.list_addresses(next.source, next.rows, &mut upcoming);
                }
                let target =
                    Target { layers, ids: rows.start * top_k..rows.end * top_k, bypass_cache, upcoming: &upcoming };
                if !spread.write(tile, &mut picked, target)? {
                    self.check_tile::<D>(first, tile, mask)?;
                }
            }
            Ok(())
        })
    }

    /// The source's own ids for these rows of the output, if one source holds them all, as int16 that cannot change.
    fn rows_in_place(&self, output_rows: Range<usize>) -> Option<&[i16]> {
        let Transfer { source, rows, .. } = self.transfers(output_rows.clone()).next()?;
        let is_plain = source.id_type == IdType::I16 && matches!(source.encoding, Encoding::Raw);
        let bytes = source.memory.stable().filter(|_| is_plain && rows.len() == output_rows.len())?;
        let (ids, row_ids) = (bytemuck::try_cast_slice(bytes).ok()?, self.shape.row_ids());
        Some(&ids[rows.start * row_ids..rows.end * row_ids])
    }

    /// Reads the output's rows from `first` on, and sets `mask` for those that a source holds. Says
    /// whether there are any.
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
        // The other rows get filler later. Until then they copy a row that was read, so that they add no fault.
        if held * width < tile.len() {
            for row in (0..tile.len() / width).filter(|&row| mask.get(row) != Some(&1)) {
                tile.copy_within(real * width..(real + 1) * width, row * width);
            }
        }
        Ok(true)
    }

    /// Goes through a tile that is not clean: each row is real, absent, or an error.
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
            // The reader words this error, with the id as it was sent.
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

/// Cuts each layer of `ids` into parts, and gives the first part of every layer, then the second, and so on.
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
