//! What the ids say: faults, differences and totals.

pub mod check;
pub mod compare;
pub mod stats;
mod stuck;
