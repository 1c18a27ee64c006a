//! Growing storage for ids that are still arriving. Rows that an earlier choice has too are not kept.

use crate::arch::ALIGNMENT;
use crate::decode::prefix::CommonPrefix;
use crate::wire::chain::ViewChain;
use crate::{Result, Storage, View};

/// The most that is allocated on the word of a header or a hint. Past it, storage grows as the ids arrive.
const MAX_TRUSTED_SIZE: usize = 64 << 20;
/// Room for the block that is being compared, and the start of a row that the block before left over.
const COMPARING_SIZE: usize = 48 << 10;

/// All sizes are in bytes.
pub struct IdBuffer {
    storage: Storage,
    /// The ids that have been written and kept lie between these two offsets of `storage`.
    start: usize,
    end: usize,
    expected_size: Option<usize>,
    /// Set as long as every whole row so far has matched an earlier choice's.
    comparison: Option<CommonPrefix>,
    /// The rows that did match, once the comparison has ended. They come before those in `storage`.
    shared: ViewChain,
    shared_size: usize,
}

impl IdBuffer {
    pub fn new(expected_size: Option<usize>, comparison: Option<CommonPrefix>) -> Result<Self> {
        let storage = allocate(if comparison.is_some() { Some(COMPARING_SIZE) } else { expected_size })?;
        Ok(Self { storage, start: 0, end: 0, expected_size, comparison, shared: ViewChain::default(), shared_size: 0 })
    }

    /// How much has been written, whether it was kept or not.
    pub fn len(&self) -> usize {
        self.shared_size + self.end - self.start
    }

    pub fn capacity(&self) -> usize {
        self.storage.bytes().len()
    }

    /// How much more fits without growing the storage.
    pub fn spare(&self) -> usize {
        self.capacity() - self.end
    }

    /// While this is true, ids should be written in small blocks, which are compared while they are in the cache.
    pub fn is_comparing(&self) -> bool {
        self.comparison.is_some()
    }

    /// The memory for the next `size` bytes. They count as written only after [`Self::commit`].
    pub fn room_for(&mut self, size: usize) -> Result<&mut [u8]> {
        let (used, needed, capacity) = (self.end, self.end + size, self.capacity());
        if needed > capacity {
            self.storage.resize(needed.max(2 * capacity), used).or_else(|_| self.storage.resize(needed, used))?;
        }
        Ok(&mut self.storage.bytes_mut()[used..needed])
    }

    pub fn commit(&mut self, size: usize) -> Result<()> {
        self.end += size;
        let Some(comparison) = &mut self.comparison else { return Ok(()) };
        let written = &self.storage.bytes()[self.start..self.end];
        let rows = &written[..written.len() - written.len() % comparison.row_bytes];
        let matched = comparison.extend(rows);
        let (has_ended, kept) = (matched < rows.len(), self.start + matched..self.end);
        self.shared_size += matched;

        // What is kept moves to the front. Its end stays aligned as it was, because the kernels write whole lines.
        self.start = kept.start % ALIGNMENT;
        self.end = self.start + kept.len();
        if has_ended {
            self.end_comparison();
            let rest = self.expected_size.map(|size| size.saturating_sub(self.shared_size) + self.start);
            let mut storage = allocate(rest.map(|size| size.max(self.end)))?;
            if storage.bytes().len() < self.end {
                storage.resize(self.end, 0)?;
            }
            storage.bytes_mut()[self.start..self.end].copy_from_slice(&self.storage.bytes()[kept]);
            self.storage = storage;
        } else {
            self.storage.bytes_mut().copy_within(kept, self.start);
        }
        Ok(())
    }

    fn end_comparison(&mut self) {
        if let Some(comparison) = self.comparison.take() {
            self.shared = comparison.ids();
        }
    }

    /// Everything that was written, followed by this many zeros.
    pub fn finish(mut self, zeros: usize) -> Result<ViewChain> {
        self.end_comparison();
        self.room_for(zeros)?.fill(0);
        self.storage.resize(self.end + zeros, self.end + zeros)?;
        Ok(self.shared.followed_by(View::from(self.storage).starting_at(self.start)))
    }
}

fn allocate(expected_size: Option<usize>) -> Result<Storage> {
    let storage = match expected_size {
        Some(size @ ..=MAX_TRUSTED_SIZE) => Storage::new(size),
        Some(_) => Storage::resizable(MAX_TRUSTED_SIZE),
        None => Storage::resizable(0),
    };
    // The expected size may be wrong, so failing to allocate it must not fail the read.
    storage.or_else(|_| Storage::resizable(0))
}
