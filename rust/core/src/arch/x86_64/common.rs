//! Constants and types that the kernels share.

/// How many bytes ahead of the decoder its text is prefetched.
pub const PREFETCH_DISTANCE: usize = 4096;
pub const ALPHABET: &[u8; 64] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

/// A cache line of output.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct Line(pub [u8; 64]);
