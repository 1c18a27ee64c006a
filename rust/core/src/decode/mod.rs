//! Turns a [`Source`](crate::Source) into checked ids, with one row for each token.

pub mod align;
pub(crate) mod assemble;
pub mod hold;
pub mod length_checks;
pub mod push;
pub(crate) mod read;
