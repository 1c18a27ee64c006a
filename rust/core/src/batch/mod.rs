//! Samples as the arrays that a trainer takes.

pub mod pack;
