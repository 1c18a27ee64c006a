//! Analyses decoded ids: finds faults, compares two routings, and counts experts.

pub mod check;
pub mod compare;
mod dense;
pub mod stats;
mod stuck;

/// `wanted` has a flag for each position. Positions past its end are not wanted, and `None` wants all.
fn is_wanted(wanted: Option<&[u8]>, position: usize) -> bool {
    wanted.is_none_or(|flags| flags.get(position).is_some_and(|&flag| flag != 0))
}
