//! The basic types that every other module uses.

pub mod columns;
pub mod error;
pub mod fallible;
pub mod filler;
pub mod ids;
pub mod layout;
pub mod options;
pub mod routed;
pub mod shape;
