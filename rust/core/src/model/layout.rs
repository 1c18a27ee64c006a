//! What the model says about its routing.

use std::sync::Arc;

use crate::{Result, Shape, fail};

const MAX_LAYERS: usize = 1 << 16;
const MAX_EXPERTS: usize = i16::MAX as usize + 1;

/// Cloning one is cheap.
#[derive(Clone, Debug)]
pub struct Layout {
    top_k: usize,
    num_experts: usize,
    /// One flag per layer of the model.
    is_moe: Arc<[bool]>,
    moe_layers: Arc<[usize]>,
}

impl Layout {
    pub fn new(layers: usize, top_k: usize, num_experts: usize, dense: &[usize]) -> Result<Self> {
        for (name, value, most) in
            [("layers", layers, MAX_LAYERS), ("num_experts", num_experts, MAX_EXPERTS), ("top_k", top_k, num_experts)]
        {
            if !(1..=most).contains(&value) {
                fail!(Usage, "{name} must be between 1 and {most}, got {value}");
            }
        }
        let mut is_moe = vec![true; layers];
        for &layer in dense {
            if layer >= layers {
                fail!(Usage, "dense_layers must be below layers ({layers}), got {layer}");
            }
            is_moe[layer] = false;
        }
        let moe_layers: Arc<[_]> = (0..layers).filter(|&layer| is_moe[layer]).collect();
        if moe_layers.is_empty() {
            fail!(Usage, "dense_layers covers all {layers} layers, which leaves no experts");
        }
        Ok(Self { top_k, num_experts, is_moe: is_moe.into(), moe_layers })
    }

    pub fn layers(&self) -> usize {
        self.is_moe.len()
    }

    pub fn top_k(&self) -> usize {
        self.top_k
    }

    pub fn num_experts(&self) -> usize {
        self.num_experts
    }

    /// Whether a layer of the model has a router.
    pub fn is_moe(&self, layer: usize) -> bool {
        self.is_moe.get(layer) == Some(&true)
    }

    pub fn moe_layers(&self) -> &[usize] {
        &self.moe_layers
    }

    /// No rows, and a column for every layer.
    pub fn empty_shape(&self) -> Result<Shape> {
        Shape::new(0, self.layers(), self.top_k)
    }

    /// Accepts a column for every layer, or for every MoE layer.
    pub fn check_shape(&self, field: &str, shape: Shape) -> Result<()> {
        let (layers, moe_layers, top_k) = (self.layers(), self.moe_layers.len(), self.top_k);
        if shape.top_k() != top_k || ![layers, moe_layers].contains(&shape.layers()) {
            let or_moe = if layers == moe_layers { String::new() } else { format!(" (or {moe_layers} MoE layers)") };
            fail!(
                Alignment { field: field, expected: (layers, top_k), got: (shape.layers(), shape.top_k()) },
                "{field}: the layout expects {layers} layers{or_moe} and top_k {top_k}, got shape {shape}"
            );
        }
        Ok(())
    }

    /// The model's number for a column of a shape that passed [`Self::check_shape`].
    pub fn layer_of(&self, shape: Shape, column: usize) -> usize {
        if shape.layers() == self.layers() { column } else { self.moe_layers[column] }
    }

    /// The column that holds a layer of the model, if `shape` has one.
    pub fn column_of(&self, shape: Shape, layer: usize) -> Option<usize> {
        if shape.layers() == self.layers() {
            (layer < self.layers()).then_some(layer)
        } else {
            self.moe_layers.binary_search(&layer).ok()
        }
    }
}
