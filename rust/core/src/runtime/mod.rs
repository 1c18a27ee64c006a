//! Memory and threads.

pub mod storage;
pub mod threads;
