//! The formats in which servers send routing. Each is recognised as a [`Source`](source::Source).

pub(crate) mod base64;
pub(crate) mod chain;
pub(crate) mod declared;
pub(crate) mod decoded;
pub(crate) mod decoded_text;
mod forms;
pub mod json;
mod lists;
pub(crate) mod memory;
pub(crate) mod nemo;
pub(crate) mod npy;
pub(crate) mod source;

pub use forms::{Envelope, object, raw, text};
pub use lists::NestedLists;
