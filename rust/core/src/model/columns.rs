//! Which parts of a row hold routing.

use super::fallible::filled_vec;
use crate::{Layout, Result, Shape};

/// Which columns of a row hold routing. What a dense layer's column holds means nothing.
pub(crate) struct Columns {
    pub is_moe: Vec<bool>,
    top_k: usize,
}

impl Columns {
    pub fn new(field: &str, shape: Shape, layout: Option<&Layout>) -> Result<Self> {
        layout.map_or(Ok(()), |layout| layout.check_shape(field, shape))?;
        shape.check_backed()?;
        let mut is_moe = filled_vec(true, shape.layers())?;
        if let Some(layout) = layout {
            for (column, flag) in is_moe.iter_mut().enumerate() {
                *flag = layout.is_moe(layout.layer_of(shape, column));
            }
        }
        Ok(Self { is_moe, top_k: shape.top_k() })
    }

    /// Each MoE column of `row`, with its ids.
    pub fn cells<'a>(&'a self, row: &'a [i16]) -> impl Iterator<Item = (usize, &'a [i16])> {
        row.chunks_exact(self.top_k).enumerate().filter(|&(column, _)| self.is_moe[column])
    }

    pub fn is_missing(&self, row: &[i16]) -> bool {
        self.cells(row).all(|(_, cell)| cell.iter().all(|&id| id == crate::model::ids::MISSING))
    }
}
