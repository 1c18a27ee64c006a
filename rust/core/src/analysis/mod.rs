//! What the ids say: faults, differences and totals.

pub mod check;
pub mod compare;
mod dense;
pub mod stats;
mod stuck;

/// `wanted` has a flag for each position, and leaves out those that are 0 or beyond its end.
fn is_wanted(wanted: Option<&[u8]>, position: usize) -> bool {
    wanted.is_none_or(|flags| flags.get(position).is_some_and(|&flag| flag != 0))
}
