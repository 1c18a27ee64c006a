//! Turns a [`Source`](crate::Source) into checked ids, with one row for each token.

pub mod ahead;
pub mod align;
pub(crate) mod assemble;
pub mod group;
pub mod length_checks;
mod prefix;
pub mod push;
pub(crate) mod read;
