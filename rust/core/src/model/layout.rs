//! What the model says about its routing.

use std::sync::Arc;

use super::fallible::filled_vec;
use crate::{Result, Shape, fail};

const MAX_LAYERS: usize = 1 << 16;
const MAX_EXPERTS: usize = i16::MAX as usize + 1;
const BYTE_VALUES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LayerKind {
    /// No experts.
    Dense,
    /// Experts that are looked up by token id. There is no choice to replay, and not every server records them.
    Hash,
    /// Experts that a router chooses.
    Moe,
}

/// Cloning one is cheap.
#[derive(Clone, Debug)]
pub struct Layout {
    top_k: usize,
    num_experts: usize,
    kinds: Arc<[LayerKind]>,
    moe_layers: Arc<[usize]>,
    /// The MoE layers and the hash layers.
    expert_layers: Arc<[usize]>,
}

impl Layout {
    pub fn new(layers: usize, top_k: usize, num_experts: usize, dense: &[usize], hash: &[usize]) -> Result<Self> {
        for (name, value, most) in
            [("layers", layers, MAX_LAYERS), ("num_experts", num_experts, MAX_EXPERTS), ("top_k", top_k, num_experts)]
        {
            if !(1..=most).contains(&value) {
                fail!(Usage, "{name} must be between 1 and {most}, got {value}");
            }
        }
        let mut kinds = vec![LayerKind::Moe; layers];
        for (name, kind, numbers) in [("dense_layers", LayerKind::Dense, dense), ("hash_layers", LayerKind::Hash, hash)]
        {
            for &layer in numbers {
                if layer >= layers {
                    fail!(Usage, "{name} must be below layers ({layers}), got {layer}");
                }
                if ![LayerKind::Moe, kind].contains(&kinds[layer]) {
                    fail!(Usage, "layer {layer} is in both dense_layers and hash_layers");
                }
                kinds[layer] = kind;
            }
        }
        let moe_layers: Arc<[_]> = (0..layers).filter(|&layer| kinds[layer] == LayerKind::Moe).collect();
        if moe_layers.is_empty() {
            let names = if hash.is_empty() { "dense_layers covers" } else { "dense_layers and hash_layers cover" };
            fail!(Usage, "{names} all {layers} layers, which leaves no experts to choose");
        }
        let expert_layers = (0..layers).filter(|&layer| kinds[layer] != LayerKind::Dense).collect();
        Ok(Self { top_k, num_experts, kinds: kinds.into(), moe_layers, expert_layers })
    }

    /// The same layers, with the highest possible number of experts. A reader with this layout knows which layers
    /// are dense, but accepts ids beyond the model's range.
    pub(crate) fn with_any_expert(&self) -> Self {
        Self { num_experts: MAX_EXPERTS, ..self.clone() }
    }

    pub fn layers(&self) -> usize {
        self.kinds.len()
    }

    pub fn top_k(&self) -> usize {
        self.top_k
    }

    pub fn highest_id(&self) -> i16 {
        (self.num_experts - 1) as i16
    }

    pub fn num_experts(&self) -> usize {
        self.num_experts
    }

    pub fn kind(&self, layer: usize) -> Option<LayerKind> {
        self.kinds.get(layer).copied()
    }

    /// Whether a layer of the model has a router that chooses.
    pub fn is_moe(&self, layer: usize) -> bool {
        self.kind(layer) == Some(LayerKind::Moe)
    }

    pub fn moe_layers(&self) -> &[usize] {
        &self.moe_layers
    }

    /// No rows, and a column for every layer.
    pub fn empty_shape(&self) -> Result<Shape> {
        Shape::new(0, self.layers(), self.top_k)
    }

    /// Accepts a column for every layer, or for every MoE layer, with or without the hash layers.
    pub fn check_shape(&self, field: &str, shape: Shape) -> Result<()> {
        let (layers, top_k) = (self.layers(), self.top_k);
        let (with_hash, moe_layers) = (self.expert_layers.len(), self.moe_layers.len());
        if shape.top_k() != top_k || ![layers, with_hash, moe_layers].contains(&shape.layers()) {
            let or_moe = match moe_layers {
                _ if moe_layers == layers => String::new(),
                _ if [layers, moe_layers].contains(&with_hash) => format!(" (or {moe_layers} MoE layers)"),
                _ => format!(" (or {moe_layers} MoE layers, or {with_hash} with the hash layers)"),
            };
            fail!(
                Alignment { field: field, expected: (layers, top_k), got: (shape.layers(), shape.top_k()) },
                "{field}: the layout expects {layers} layers{or_moe} and top_k {top_k}, got shape {shape}"
            );
        }
        Ok(())
    }

    /// Refuses uint8 ids that were wrapped, which is to say cast from a model with more experts than a byte holds.
    ///
    /// The type alone proves nothing: prime-rl picks it for each reply, from the highest id in it. But each
    /// new expert that a layer uses is below 256 with a chance of only 256 in `num_experts`, however uneven the
    /// load is. `read_row` fills in one of `shape`'s rows.
    pub(crate) fn check_bytes_not_wrapped(
        &self,
        field: &str,
        shape: Shape,
        mut read_row: impl FnMut(usize, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        /// The chance of refusing ids that were not wrapped is 2 to the power of minus this.
        const CERTAINTY_BITS: f64 = 64.0;
        /// Wrapped ids spread over the whole byte. Ids that all stay below this are a smaller model's.
        const HIGH_ID: u8 = 192;

        let experts = self.num_experts;
        // `MAX_EXPERTS` stands for a number that is not known.
        if experts <= BYTE_VALUES || experts == MAX_EXPERTS || shape.rows() == 0 {
            return Ok(());
        }
        self.check_shape(field, shape)?;
        let too_many = (CERTAINTY_BITS / (experts as f64 / BYTE_VALUES as f64).log2()) as usize;
        let (mut row, mut is_used) =
            (filled_vec(0, shape.row_ids())?, filled_vec([false; BYTE_VALUES], shape.layers())?);
        let (mut used, mut highest) = (0, 0);
        for index in 0..shape.rows() {
            read_row(index, &mut row)?;
            let cells = row.chunks_exact(self.top_k).enumerate();
            for (column, cell) in cells.filter(|&(column, _)| self.kind_of(shape, column) == LayerKind::Moe) {
                // Zeros are also what a server sends for rows that it did not capture.
                for &id in cell.iter().filter(|&&id| id != 0) {
                    used += usize::from(!std::mem::replace(&mut is_used[column][usize::from(id)], true));
                    highest = highest.max(id);
                }
            }
            if used > too_many && highest >= HIGH_ID {
                fail!(
                    Invalid { field: field, expected: "uint16", got: "uint8" },
                    "{field}: the ids came as uint8, which cannot hold the layout's {experts} experts, and too many \
                     are in use for all to be below 256 by chance. They were wrapped to a byte: send them as uint16"
                );
            }
        }
        Ok(())
    }

    /// The layers that a shape has columns for, unless that is all of them.
    fn layers_held(&self, shape: Shape) -> Option<&[usize]> {
        match shape.layers() {
            columns if columns == self.layers() => None,
            columns if columns == self.expert_layers.len() => Some(&self.expert_layers),
            _ => Some(&self.moe_layers),
        }
    }

    /// The model's number for a column of a shape that passed [`Self::check_shape`].
    pub fn layer_of(&self, shape: Shape, column: usize) -> usize {
        self.layers_held(shape).map_or(column, |layers| layers[column])
    }

    /// The kind of layer in a column of a shape that passed [`Self::check_shape`].
    pub fn kind_of(&self, shape: Shape, column: usize) -> LayerKind {
        self.kinds[self.layer_of(shape, column)]
    }

    /// The column that holds a layer of the model, if `shape` has one.
    pub fn column_of(&self, shape: Shape, layer: usize) -> Option<usize> {
        match self.layers_held(shape) {
            None => (layer < self.layers()).then_some(layer),
            Some(layers) => layers.binary_search(&layer).ok(),
        }
    }
}
