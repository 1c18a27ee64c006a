//! Vector code for x86-64.

mod avx2;
mod avx512;
mod fused;
mod widen;

pub use fused::Kernel;
pub use widen::widen_past_cache;
