//! Input bytes, such as a Python buffer that another thread could be writing to.

use std::ops::Range;
use std::sync::Arc;

use super::decoded::DecodedIds;

/// Bytes to read. Unless they are [`stable`](Self::stable), each block is copied before it is looked
/// at, so a concurrent write can change the result but cannot get between a check and a use.
pub trait Memory: Send + Sync {
    fn size(&self) -> usize;

    /// The bytes, if nothing can change them.
    fn stable(&self) -> Option<&[u8]>;

    /// Fills `out` from `offset`. Panics if that range is out of bounds.
    fn copy_to(&self, offset: usize, out: &mut [u8]);

    /// Fills each of `words` from `offset`, then from `stride` bytes further on, and so on. This is a method so that
    /// `copy_to` is inlined into the loop: each word is then one load, and the cache misses overlap.
    fn copy_words(&self, offset: usize, stride: usize, words: &mut [[u8; 8]]) {
        for (index, word) in words.iter_mut().enumerate() {
            self.copy_to(offset + index * stride, word);
        }
    }

    /// Where the bytes lie, if known. Only a hint for prefetching, and never read through.
    fn address(&self) -> Option<*const u8> {
        self.stable().map(<[u8]>::as_ptr)
    }

    /// For input that has been decoded already: the ids that the bytes at this offset became.
    fn decoded_at(&self, _offset: usize) -> Option<&DecodedIds> {
        None
    }

    /// Records that this range has been decoded, which proves that it holds nothing but base64.
    fn mark_as_base64(&self, _range: Range<usize>) {}
}

impl<T: bytemuck::Pod + Send + Sync> Memory for Vec<T> {
    fn size(&self) -> usize {
        size_of_val(self.as_slice())
    }

    fn stable(&self) -> Option<&[u8]> {
        Some(bytemuck::cast_slice(self))
    }

    fn copy_to(&self, offset: usize, out: &mut [u8]) {
        out.copy_from_slice(&bytemuck::cast_slice(self)[offset..offset + out.len()]);
    }
}

/// The bytes of `whole` from `start` on.
pub struct Suffix {
    pub whole: Arc<dyn Memory>,
    pub start: usize,
}

impl Memory for Suffix {
    fn size(&self) -> usize {
        self.whole.size() - self.start
    }

    fn stable(&self) -> Option<&[u8]> {
        Some(&self.whole.stable()?[self.start..])
    }

    fn copy_to(&self, offset: usize, out: &mut [u8]) {
        self.whole.copy_to(self.start + offset, out);
    }
}
