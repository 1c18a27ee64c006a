//! Samples as the arrays that a trainer takes.
//!
//! A [`Geometry`] says which token each output row belongs to, from the samples' lengths alone. A
//! [`BatchPlan`] joins it with the samples' routing, checks every count, and then writes the arrays.

mod by_layer;
mod by_token;
mod fill;
mod gather;
mod geometry;
mod labels;
mod missing;
mod plan;
mod sharding;

pub use geometry::{Geometry, Run, Side, Total};
pub use plan::{BatchOptions, BatchPlan, Order, Sample};
pub use sharding::{Rank, Sharding, Split, Tail};
