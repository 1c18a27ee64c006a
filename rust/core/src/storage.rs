//! Memory for results. Faulting in fresh pages costs more than decoding into them, so large results
//! get huge pages, and a few dropped results are kept for the next call.

use std::sync::Mutex;

use memmap2::MmapMut;

use crate::{Result, error};

/// A result this large does not fit in the cache of the core that writes it.
pub const BEYOND_CACHE: usize = 1 << 20;
const HUGE_PAGE: usize = 2 << 20;
const MAP_FROM: usize = 2 * HUGE_PAGE;
const RECYCLE_FROM: usize = 64 << 10;
const RECYCLED_BYTES: usize = 64 << 20;
const RECYCLED_BLOCKS: usize = 256;

/// Oldest first. Only ever taken with `try_lock`: a child forked while it was held must not wait.
static RECYCLED: Mutex<Vec<Block>> = Mutex::new(Vec::new());

enum Block {
    Heap(Vec<u64>),
    Mapped { map: MmapMut, offset: usize, capacity: usize },
}

impl Block {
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
        let mut blocks = RECYCLED.try_lock().ok()?;
        let fits = size..=size.saturating_add(size / 8);
        let index = blocks.iter().rposition(|block| fits.contains(&block.bytes().len()))?;
        Some(blocks.remove(index))
    }

    fn recycle(self) {
        if !(RECYCLE_FROM..=RECYCLED_BYTES).contains(&self.bytes().len()) {
            return;
        }
        let Ok(mut blocks) = RECYCLED.try_lock() else { return };
        blocks.push(self);
        let mut bytes: usize = blocks.iter().map(|block| block.bytes().len()).sum();
        while blocks.len() > RECYCLED_BLOCKS || bytes > RECYCLED_BYTES {
            bytes -= blocks.remove(0).bytes().len();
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
    block: Block,
    size: usize,
}

impl Storage {
    /// The bytes may be those of an earlier result, so the caller must write every one.
    pub fn new(size: usize) -> Result<Self> {
        let block = Block::recycled(size)
            .or_else(|| Block::new(size))
            .or_else(|| {
                RECYCLED.try_lock().ok()?.clear();
                Block::new(size)
            })
            .ok_or_else(|| error!(OutOfMemory, "cannot allocate {size} bytes"))?;
        Ok(Self { block, size })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.block.bytes()[..self.size]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.block.bytes_mut()[..self.size]
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        std::mem::replace(&mut self.block, Block::Heap(Vec::new())).recycle();
    }
}

/// `vec![value; len]` that reports a failed allocation instead of aborting.
pub(crate) fn filled_vec<T: Clone>(value: T, len: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    items.try_reserve_exact(len)?;
    items.resize(len, value);
    Ok(items)
}

/// `Vec::push` that reports a failed allocation instead of aborting.
pub(crate) fn try_push<T>(items: &mut Vec<T>, item: T) -> Result<()> {
    items.try_reserve(1)?;
    items.push(item);
    Ok(())
}
