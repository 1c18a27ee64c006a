//! Mixture-of-experts routing, from a server's bytes to a trainer's batch.
//!
//! [`wire`] describes any payload as a [`Source`]. [`decode`] checks its rows against the token counts
//! and writes them into one allocation. [`analysis`] and [`batch`] read the result. Each module uses
//! only those that are declared above it here.

#[cfg(target_endian = "big")]
compile_error!("ids are read in place, so only little-endian targets are supported");

mod model;

#[allow(unsafe_code)]
mod arch;

mod runtime;

pub mod wire;

pub mod decode;

pub mod analysis;

pub mod batch;
pub mod encode;

pub use decode::assemble::{DecodePlan, Routing, assemble};
pub use model::error::{Error, ErrorKind, Fact, Facts, Result};
pub use model::filler::Filler;
pub use model::ids::IdType;
pub use model::layout::Layout;
pub use model::options::Options;
pub use model::routed::{RoutedRows, RowFormat};
pub use model::shape::Shape;
pub use runtime::release_pool;
pub use runtime::storage::{Storage, View};
pub use runtime::threads::LARGE_WORK;
pub use wire::memory::Memory;
pub use wire::source::{Form, Source};
