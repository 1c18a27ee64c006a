//! Which parts of a row hold routing, and which rows hold none.
//!
//! A row has a *column* for each layer. The `top_k` ids in one column of one row are a *cell*.

use super::fallible::filled_vec;
use super::ids::MISSING;
use crate::{Layout, Result, Shape};

/// Which columns of a row hold routing. What a dense or hash layer's column holds is not replayed.
pub(crate) struct Columns {
    pub is_moe: Vec<bool>,
    /// The offsets in a row of three ids of MoE layers, far apart. They are looked at first, to decide most rows early.
    pub probes: [usize; 3],
    top_k: usize,
}

impl Columns {
    pub fn new(field: &str, shape: Shape, layout: Option<&Layout>) -> Result<Self> {
        layout.map_or(Ok(()), |layout| layout.check_shape(field, shape))?;
        shape.check_row_size()?;
        let mut is_moe = filled_vec(true, shape.layers())?;
        if let Some(layout) = layout {
            for (column, flag) in is_moe.iter_mut().enumerate() {
                *flag = layout.is_moe(layout.layer_of(shape, column));
            }
        }
        let first_moe = is_moe.iter().take_while(|&&is_moe| !is_moe).count();
        let (last_moe, top_k) = (is_moe.iter().rposition(|&is_moe| is_moe).unwrap_or(0), shape.top_k());
        let probes = [first_moe * top_k, (first_moe + 1) * top_k - 1, (last_moe + 1) * top_k - 1];
        Ok(Self { is_moe, probes, top_k })
    }

    /// Each MoE column of `row`, with its ids.
    pub fn cells<'a>(&'a self, row: &'a [i16]) -> impl Iterator<Item = (usize, &'a [i16])> {
        row.chunks_exact(self.top_k).enumerate().filter(|&(column, _)| self.is_moe[column])
    }

    /// Whether the row is -1 in every MoE layer.
    pub fn is_missing(&self, row: &[i16]) -> bool {
        self.cells(row).all(|(_, cell)| cell.iter().all(|&id| id == MISSING))
    }

    /// Whether no router wrote to the row: every MoE layer is blank.
    #[inline]
    pub fn is_absent(&self, row: &[i16]) -> bool {
        // Nearly every real row has an id above zero among these three.
        self.probes.iter().fold(0, |highest, &index| row[index].max(highest)) == 0
            && self.cells(row).all(|(_, cell)| self.is_blank(cell))
    }

    /// Whether a cell is missing (all -1) or uncaptured.
    #[inline]
    pub fn is_blank(&self, cell: &[i16]) -> bool {
        self.is_uncaptured(cell) || cell.iter().all(|&id| id == MISSING)
    }

    /// Whether a cell is all zeros, which no router chooses. With one expert for each token, a zero
    /// cannot be told from expert 0.
    #[inline]
    pub fn is_uncaptured(&self, cell: &[i16]) -> bool {
        self.top_k > 1 && cell.iter().all(|&id| id == 0)
    }
}

/// An expert that a cell holds more than once.
pub(crate) fn repeated_id(cell: &[i16]) -> Option<i16> {
    (1..cell.len()).find(|&slot| cell[slot] != MISSING && cell[..slot].contains(&cell[slot])).map(|slot| cell[slot])
}
