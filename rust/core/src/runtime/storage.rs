//! Memory for results. Faulting in fresh pages costs more than decoding into them, so large results
//! get huge pages, and a few dropped results are kept for the next call.

use std::sync::Mutex;

use memmap2::MmapMut;

use crate::{Error, Result};

/// A result this large does not fit in the cache of the core that writes it.
pub const BEYOND_CACHE: usize = 1 << 20;
const HUGE_PAGE: usize = 2 << 20;
const MAP_FROM: usize = 2 * HUGE_PAGE;
const RECYCLE_FROM: usize = 64 << 10;
const RECYCLED_BYTES: usize = 64 << 20;
const RECYCLED_ALLOCATIONS: usize = 256;

/// Oldest first. Only ever taken with `try_lock`: a child forked while it was held must not wait.
static RECYCLED: Mutex<Vec<Allocation>> = Mutex::new(Vec::new());

enum Allocation {
    Heap(Vec<u64>),
    Mapped { map: MmapMut, offset: usize, capacity: usize },
}

impl Allocation {
    fn new(size: usize) -> Option<Self> {
        if size < MAP_FROM {
            return bytemuck::try_zeroed_vec(size.div_ceil(8)).ok().map(Self::Heap);
        }
        // The last huge page is only worth having if little of it goes unused.
        let rounded = size.checked_next_multiple_of(HUGE_PAGE)?;
        let capacity = if rounded - size <= size / 16 { rounded } else { size };
        let map = MmapMut::map_anon(capacity.checked_add(HUGE_PAGE)?).ok()?;
        let offset = map.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
        // Advice is optional: without it the pages are small.
        #[cfg(target_os = "linux")]
        let _ = map.advise_range(memmap2::Advice::HugePage, offset, capacity - capacity % HUGE_PAGE);
        Some(Self::Mapped { map, offset, capacity })
    }

    fn recycled(size: usize) -> Option<Self> {
        if size < RECYCLE_FROM {
            return None;
        }
        let mut pool = RECYCLED.try_lock().ok()?;
        let fits = size..=size.saturating_add(size / 8);
        let index = pool.iter().rposition(|allocation| fits.contains(&allocation.bytes().len()))?;
        Some(pool.remove(index))
    }

    fn recycle(self) {
        if !(RECYCLE_FROM..=RECYCLED_BYTES).contains(&self.bytes().len()) {
            return;
        }
        let Ok(mut pool) = RECYCLED.try_lock() else { return };
        pool.push(self);
        let mut bytes: usize = pool.iter().map(|allocation| allocation.bytes().len()).sum();
        while pool.len() > RECYCLED_ALLOCATIONS || bytes > RECYCLED_BYTES {
            bytes -= pool.remove(0).bytes().len();
        }
    }

    fn bytes(&self) -> &[u8] {
        match self {
            Self::Heap(words) => bytemuck::cast_slice(words),
            Self::Mapped { map, offset, capacity } => &map[*offset..][..*capacity],
        }
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Heap(words) => bytemuck::cast_slice_mut(words),
            Self::Mapped { map, offset, capacity } => &mut map[*offset..][..*capacity],
        }
    }
}

/// Bytes aligned for any id type, at an address that stays the same when the value moves.
pub struct Storage {
    allocation: Allocation,
    size: usize,
}

impl Storage {
    /// The bytes may be those of an earlier result, so the caller must write every one.
    pub fn new(size: usize) -> Result<Self> {
        let allocation = Allocation::recycled(size)
            .or_else(|| Allocation::new(size))
            .or_else(|| {
                release_pool();
                Allocation::new(size)
            })
            .ok_or(Error::OUT_OF_MEMORY)?;
        Ok(Self { allocation, size })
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
        std::mem::replace(&mut self.allocation, Allocation::Heap(Vec::new())).recycle();
    }
}

/// Frees the dropped results that are kept for reuse, and says how many bytes they took.
pub fn release_pool() -> usize {
    let Ok(mut pool) = RECYCLED.try_lock() else { return 0 };
    pool.drain(..).map(|allocation| allocation.bytes().len()).sum()
}
