//! The same interface for processors other than x86-64, for which we have no hand-written kernels.

use super::convert;
use super::tile::{Target, Tile, widen_layers};
use crate::IdType;
use crate::model::ids::Id;

/// This type has no values, so the base64 crate decodes everything.
#[derive(Clone, Copy)]
pub enum Kernel {}

impl Kernel {
    pub fn detect(_wire: IdType, _stored: IdType) -> Option<Self> {
        None
    }

    pub fn decode(self, _text: &[u8], _out: &mut [u8], _highest: i16, _bypass_cache: bool) -> bool {
        match self {}
    }
}

pub fn prefetch(_address: usize) {}

pub fn widen_past_cache<D: Id>(from: &[i16], to: &mut [D], _upcoming: Option<*const u8>) {
    convert(from, to);
}

pub fn widen_layers_past_cache<D: Id>(from: &[i16], target: Target<'_, '_, D>) {
    widen_layers(from, target);
}

/// This type has no values, so the loops for any `top_k` do the work.
#[derive(Clone, Copy)]
pub enum Top8 {}

impl Top8 {
    pub fn detect(_top_k: usize) -> Option<Self> {
        None
    }

    pub fn cells_are_valid(self, _ids: &[i16], _followers: &[u16], _num_experts: u16) -> bool {
        match self {}
    }

    pub fn spread<D: Id>(self, _tile: Tile<'_>, _target: Target<'_, '_, D>, _num_experts: u16) -> bool {
        match self {}
    }
}
