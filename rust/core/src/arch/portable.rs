//! The same face for processors that have no vector code of ours.

use super::convert;
use crate::IdType;
use crate::model::ids::Id;

/// There is none, so the base64 crate decodes everything.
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

pub fn widen_past_cache<D: Id>(from: &[i16], to: &mut [D], _upcoming: Option<*const u8>) {
    convert(from, to);
}
