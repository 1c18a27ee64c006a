//! From a described payload to checked ids, one row for each token.

pub mod align;
pub(crate) mod assemble;
pub mod hold;
pub mod length_checks;
pub mod push;
pub(crate) mod read;
