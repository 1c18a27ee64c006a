//! Memory for results.

use std::ops::Range;
use std::sync::Arc;

use super::allocation::Allocation;
use super::pool;
use crate::{Error, Result, RoutedRows};

/// A result this large does not fit in the cache of the core that writes it.
pub const BEYOND_CACHE: usize = 1 << 20;

/// Bytes aligned to a cache line, at an address that stays the same when the value moves.
pub struct Storage {
    allocation: Allocation,
    size: usize,
}

impl Storage {
    /// The bytes may be those of an earlier result, so the caller must write every one.
    pub fn new(size: usize) -> Result<Self> {
        // The pool can only reuse a part of a very large allocation if it can be resized.
        let allocate = if size > pool::MAX_BYTES { Allocation::resizable } else { Allocation::new };
        Self::allocated(pool::take(size), size, allocate)
    }

    /// As [`Self::new`], for contents that may well outgrow `size`.
    pub fn resizable(size: usize) -> Result<Self> {
        Self::allocated(None, size, Allocation::resizable)
    }

    fn allocated(reused: Option<Allocation>, size: usize, allocate: fn(usize) -> Option<Allocation>) -> Result<Self> {
        let allocation = reused.or_else(|| allocate(size)).or_else(|| {
            pool::release_pool();
            allocate(size)
        });
        let mut storage = Self { allocation: allocation.ok_or(Error::OUT_OF_MEMORY)?, size };
        // In tests, a byte that was never written must not look right because an earlier result left it there.
        if cfg!(debug_assertions) {
            storage.bytes_mut().fill(0xa5);
        }
        Ok(storage)
    }

    /// Changes the size, and keeps the first `kept` bytes. Large storage is not copied, on Linux.
    pub fn resize(&mut self, size: usize, kept: usize) -> Result<()> {
        if pool::fits_closely(size, self.allocation.capacity()) || self.allocation.resize(size) {
            self.size = size;
            return Ok(());
        }
        let mut moved = if size > self.size { Self::resizable(size) } else { Self::new(size) }?;
        moved.bytes_mut()[..kept].copy_from_slice(&self.bytes()[..kept]);
        *self = moved;
        Ok(())
    }

    pub fn bytes(&self) -> &[u8] {
        &self.allocation.bytes()[..self.size]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.allocation.bytes_mut()[..self.size]
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        pool::give(std::mem::replace(&mut self.allocation, Allocation::EMPTY));
    }
}

/// A read-only range of a storage, which other views may share.
#[derive(Clone)]
pub struct View {
    storage: Arc<Storage>,
    range: Range<usize>,
    /// What is known about the rows in the storage. It may reach beyond this view.
    pub routed: Option<RoutedRows>,
}

impl View {
    pub fn bytes(&self) -> &[u8] {
        &self.storage.bytes()[self.range.clone()]
    }

    pub fn starting_at(&self, offset: usize) -> Self {
        Self { range: self.range.start + offset..self.range.end, ..self.clone() }
    }

    /// This range of the view. `None` if it is too small a part of the storage to justify keeping all of it alive.
    pub fn slice_if_large(&self, range: Range<usize>) -> Option<Self> {
        let range = self.range.start + range.start..self.range.start + range.end;
        (range.end <= self.range.end && pool::fits_closely(range.len(), self.storage.size))
            .then(|| Self { range, ..self.clone() })
    }
}

impl From<Storage> for View {
    fn from(storage: Storage) -> Self {
        Self { range: 0..storage.size, storage: Arc::new(storage), routed: None }
    }
}
