//! Finds a dense layer whose column holds a router's choices, which means that the columns are shifted.
//!
//! This happens when a model has one dense layer and one multi-token prediction layer, and the server sends a column
//! for each router. There are then exactly as many columns as layers, so the shape alone looks right.

use crate::decode::read::BlockReader;
use crate::model::columns::{Columns, repeated_id};
use crate::model::fallible::{filled_vec, try_push};
use crate::model::layout::LayerKind;
use crate::{Layout, Result};

/// The dense layers that hold ids that a router could have chosen, in every real row.
pub fn routed_dense_layers(reader: &BlockReader<'_>, layout: &Layout, columns: &Columns) -> Result<Vec<usize>> {
    let (shape, top_k) = (reader.source.shape, layout.top_k());
    // Each column that has held such ids so far, and whether any was above 0: with `top_k` 1, zeros prove nothing.
    let mut suspects = Vec::new();
    for column in (0..shape.layers()).filter(|&column| layout.kind_of(shape, column) == LayerKind::Dense) {
        try_push(&mut suspects, (column, false))?;
    }
    let is_expert = |&id: &i16| usize::try_from(id).is_ok_and(|id| id < layout.num_experts());
    let mut row = filled_vec(0_i16, shape.row_ids())?;
    for index in 0..reader.source.real_rows() {
        if suspects.is_empty() {
            break;
        }
        reader.read(index * row.len(), &mut row)?;
        if columns.is_absent(&row) {
            continue;
        }
        suspects.retain_mut(|(column, above_zero)| {
            let cell = &row[*column * top_k..][..top_k];
            *above_zero |= cell.iter().any(|&id| id > 0);
            cell.iter().all(is_expert) && repeated_id(cell).is_none()
        });
    }
    // Only a shape with a column for every layer has dense ones, so a column is its layer.
    Ok(suspects.into_iter().filter_map(|(layer, above_zero)| above_zero.then_some(layer)).collect())
}
