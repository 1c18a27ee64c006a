//! Mixture-of-experts routing, from wire text to a training batch.
//!
//! [`wire`] describes any payload as a [`Source`], [`align`] turns sources and token counts into a
//! [`Plan`], and [`assemble`] decodes the plan into one allocation.

#[cfg(target_endian = "big")]
compile_error!("ids are read in place, so only little-endian targets are supported");

pub mod align;
mod assemble;
pub mod check;
mod codec;
pub mod compare;
pub mod encode;
mod error;
mod filler;
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod fused;
mod ids;
pub mod json;
mod layout;
mod memory;
mod options;
pub mod pack;
mod parallel;
mod read;
mod shape;
mod source;
pub mod stats;
mod storage;
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod streaming;
pub mod wire;

pub use assemble::{Plan, Routing, assemble};
pub use error::{Error, ErrorKind, Result};
pub use filler::Filler;
pub use ids::IdType;
pub use layout::Layout;
pub use memory::Memory;
pub use options::Options;
pub use shape::Shape;
pub use source::{Form, Source};
pub use storage::Storage;

/// Work on fewer bytes than this is too short to repay a thread or the release of a caller's lock.
pub const LARGE_WORK: usize = 1 << 20;
