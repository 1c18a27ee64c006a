//! Memory and threads.

mod allocation;
mod pool;
pub mod storage;
pub mod threads;

pub use pool::release_pool;
