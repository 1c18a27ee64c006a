//! Totals over the ids.

use super::is_wanted;
use crate::arch::extremes;
use crate::decode::read::BlockReader;
use crate::model::columns::Columns;
use crate::model::layout::LayerKind;
use crate::{Layout, Result, Source, Storage};

/// Checks every id in the first `rows` rows, and returns the smallest range that holds them and 0.
pub fn id_range(source: &Source, rows: usize, layout: Option<&Layout>) -> Result<(i16, i16)> {
    let widen = |(low, high): (i16, i16), (lower, higher): (i16, i16)| (low.min(lower), high.max(higher));
    let reader = BlockReader::new(source, layout)?;
    let ranges = reader.map_tasks(rows, |rows| {
        let mut range = (0, 0);
        reader.visit_blocks(rows, |_, ids| {
            range = widen(range, extremes(ids));
            Ok(())
        })?;
        Ok(range)
    })?;
    Ok(ranges.into_iter().fold((0, 0), widen))
}

/// How often each expert was chosen: int64 counts, `[layers, num_experts]`. Blank cells count nothing.
pub fn expert_load(source: &Source, layout: &Layout, wanted: Option<&[u8]>) -> Result<Storage> {
    let (shape, num_experts) = (source.shape, layout.num_experts());
    let columns = Columns::new(&source.field, source.shape, Some(layout))?;
    let mut storage = Storage::new(layout.layers() * num_experts * size_of::<i64>())?;
    let counts: &mut [i64] = bytemuck::cast_slice_mut(storage.bytes_mut());
    counts.fill(0);
    let reader = BlockReader::new(source, Some(layout))?;
    let mut first = 0;
    // Rows that are not wanted are not read, so they may hold anything.
    while let Some(start) = (first..source.real_rows()).find(|row| is_wanted(wanted, source.origin() + row)) {
        first = (start..source.real_rows())
            .find(|row| !is_wanted(wanted, source.origin() + row))
            .unwrap_or(source.real_rows());
        reader.visit_blocks(start..first, |_, ids| {
            for (column, cell) in
                ids.chunks_exact(shape.row_ids()).flat_map(|row| row.chunks_exact(shape.top_k()).enumerate())
            {
                if layout.kind_of(shape, column) == LayerKind::Dense || columns.is_uncaptured(cell) {
                    continue;
                }
                let counts = &mut counts[layout.layer_of(shape, column) * num_experts..][..num_experts];
                for id in cell.iter().filter_map(|&id| usize::try_from(id).ok()) {
                    counts[id] += 1;
                }
            }
            Ok(())
        })?;
    }
    Ok(storage)
}
