//! Vector code for x86-64.

mod avx2;
mod avx512;
mod common;
mod fused;
mod top8;
mod widen;

pub use fused::Kernel;
pub use top8::Top8;
pub use widen::{prefetch, widen_layers_past_cache, widen_past_cache};
