//! The options that every way of decoding shares.

use crate::{Filler, IdType, Layout};

#[derive(Clone, Debug)]
pub struct Options {
    pub max_seq_len: Option<usize>,
    pub pad: Option<Filler>,
    pub fill_missing: bool,
    pub allow_surplus: bool,
    pub layout: Option<Layout>,
    pub dtype: IdType,
    pub threads: Option<usize>,
    pub max_bytes: u64,
}

impl Options {
    /// The largest expert id that may be decoded.
    pub fn highest_id(&self) -> i16 {
        self.layout.as_ref().map_or(i16::MAX, Layout::highest_id)
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            max_seq_len: None,
            pad: Some(Filler::Zeros),
            fill_missing: false,
            allow_surplus: false,
            layout: None,
            dtype: IdType::I16,
            threads: None,
            max_bytes: 4 << 30,
        }
    }
}
