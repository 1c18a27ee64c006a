//! Copies the chosen layers into `[layers, rows, top_k]`.
//!
//! The work goes by *tiles* of a few rows, which stay in the first-level cache while they are gathered
//! from the sources, checked, and spread over the layers.

use std::ops::Range;

use super::BatchPlan;
use super::by_token::{check_fits, half_missing, invalid};
use super::gather::Gather;
use super::plan::Transfer;
use crate::arch::{CleanCheck, convert, pick_cells};
use crate::decode::read::BlockReader;
use crate::model::columns::repeated_id;
use crate::model::fallible::filled_vec;
use crate::model::ids::{Id, MISSING};
use crate::runtime::threads::{Crew, TASK_BYTES, ranges};
use crate::{Result, Source};

const TILE_IDS: usize = 6 << 10;

/// The memory that one task works in.
struct Tile {
    rows: usize,
    /// `[rows, gather.width]`
    gathered: Vec<i16>,
    /// `[layers, rows, top_k]`
    picked: Vec<i16>,
    scratch: Vec<u64>,
}

impl BatchPlan {
    /// Writes the rows that the sources hold, and sets `mask` for those that are real.
    pub(super) fn copy_by_layer<D: Id>(&self, ids: &mut [D], mask: &mut [u8]) -> Result<()> {
        if ids.is_empty() {
            return self.mark_by_probing(mask);
        }
        let (top_k, layers, crew) = (self.shape.top_k(), self.kept.len(), Crew::new(None, size_of_val(ids)));
        let gather = Gather::new(self.shape, &self.kept)?;
        let tile_rows = (1 << (TILE_IDS / gather.width.max(self.row_ids())).max(1).ilog2()).min(mask.len());
        let task_rows = (2 * TASK_BYTES / (self.row_ids() * size_of::<D>())).max(1).next_multiple_of(tile_rows);
        let experts = (self.options.layout.num_experts() as i128).min(D::MAX.into() + 1) as usize;
        let is_moe = self.kept.iter().flat_map(|&column| (0..tile_rows).map(move |_| self.columns.is_moe[column]));
        let clean = CleanCheck::new(is_moe, top_k, experts)?;

        let mut parts = parts_by_task(ids, mask.len() * top_k, task_rows * top_k)?;
        let tasks = parts.chunks_mut(layers).zip(mask.chunks_mut(task_rows)).enumerate();
        crew.run(tasks, |(task, (parts, mask))| -> Result<()> {
            let mut tile = Tile {
                rows: tile_rows,
                gathered: filled_vec(0, tile_rows * gather.width)?,
                picked: filled_vec(0, tile_rows * self.row_ids())?,
                scratch: filled_vec(0, tile_rows * gather.width)?,
            };
            for rows in ranges(0..mask.len(), tile_rows) {
                let (first, mask) = (task * task_rows + rows.start, &mut mask[rows.clone()]);
                if !self.read_tile(&gather, first, mask, &mut tile)? {
                    continue;
                }
                if !clean.passes(&tile.picked) {
                    self.check_tile::<D>(first..first + rows.len(), &tile, mask)?;
                }
                for (picked, part) in tile.picked.chunks_exact(tile_rows * top_k).zip(&mut *parts) {
                    convert(&picked[..rows.len() * top_k], &mut part[rows.start * top_k..rows.end * top_k]);
                }
            }
            Ok(())
        })?;
        if self.kept.iter().any(|&column| self.columns.is_moe[column]) { Ok(()) } else { self.mark_by_probing(mask) }
    }

    /// Reads the output's rows from `first` on, and sets `mask` for those that a source holds. Says
    /// whether there are any.
    fn read_tile(&self, gather: &Gather, first: usize, mask: &mut [u8], tile: &mut Tile) -> Result<bool> {
        let (top_k, width) = (self.shape.top_k(), gather.width);
        for Transfer { source, rows, destination } in self.transfers(first..first + mask.len()) {
            let out = &mut tile.gathered[(destination - first) * width..][..rows.len() * width];
            gather.read(source, rows.start, out, &mut tile.scratch)?;
            mask[destination - first..][..rows.len()].fill(1);
        }
        if !mask.contains(&1) {
            return Ok(false);
        }
        // The other rows get filler later. Until then, ids 0, 1, 2... let the tile pass its check.
        for (_, row) in tile.gathered.chunks_exact_mut(width).enumerate().filter(|(row, _)| mask.get(*row) != Some(&1))
        {
            row.iter_mut().zip((0..top_k).cycle()).for_each(|(slot, id)| *slot = id as i16);
        }
        pick_cells(&tile.gathered, width, &gather.starts, top_k, &mut tile.picked);
        Ok(true)
    }

    /// Goes through a tile that is not clean: each row is real, absent, or an error.
    fn check_tile<D: Id>(&self, destinations: Range<usize>, tile: &Tile, mask: &mut [u8]) -> Result<()> {
        let (top_k, first, mut whole_row) =
            (self.shape.top_k(), destinations.start, filled_vec(0, self.shape.row_ids())?);
        for Transfer { source, rows, destination } in self.transfers(destinations) {
            let reader = BlockReader::new(source, Some(&self.options.layout))?;
            for (row, index) in rows.zip(destination - first..) {
                let cell = |layer: usize| &tile.picked[(layer * tile.rows + index) * top_k..][..top_k];
                let mut moe_layers = (0..self.kept.len()).filter(|&layer| self.columns.is_moe[self.kept[layer]]);
                let may_be_absent = moe_layers.all(|layer| self.columns.is_blank(cell(layer)));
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
        if self.columns.is_moe[column] {
            if cell.contains(&MISSING) {
                return Err(half_missing(reader, row, column));
            }
            if let Some(id) = repeated_id(cell) {
                let fault = "is repeated: a router takes each expert at most once";
                return Err(invalid(reader, row, column, &format!("expert id {id}"), fault).got(id));
            }
        }
        check_fits::<D>(reader, row, column, cell)
    }

    /// Reads every column of one row, and says whether the row is real.
    pub(super) fn read_whole_row(&self, source: &Source, row: usize, out: &mut [i16]) -> Result<bool> {
        BlockReader::new(source, None)?.read(row * out.len(), out)?;
        Ok(!self.columns.is_absent(out))
    }

    /// With no MoE layer to copy, the first one shows which rows are real. So every pipeline stage gets
    /// the same mask, even one without a router.
    fn mark_by_probing(&self, mask: &mut [u8]) -> Result<()> {
        let gather = Gather::new(self.shape, &[self.columns.first_moe])?;
        let (mut cell, mut scratch) = (filled_vec(0, gather.width)?, filled_vec(0, gather.width)?);
        let mut whole_row = filled_vec(0, self.shape.row_ids())?;
        for Transfer { source, rows, destination } in self.transfers(0..mask.len()) {
            for (row, is_real) in rows.zip(&mut mask[destination..]) {
                gather.read(source, row, &mut cell, &mut scratch)?;
                *is_real = u8::from(!self.columns.is_blank(&cell) || self.read_whole_row(source, row, &mut whole_row)?);
            }
        }
        Ok(())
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
