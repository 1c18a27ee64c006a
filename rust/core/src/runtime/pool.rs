//! Keeps the memory of dropped results for the next call. The system zeroes every fresh page, which takes about as
//! long as decoding into it.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::allocation::Allocation;

const MIN_BYTES: usize = 64 << 10;
/// The most that the pool holds.
pub const MAX_BYTES: usize = 64 << 20;
/// A larger result is cut down to this size, for the next one to grow from. That leaves room for small allocations.
const OVERSIZED_HEAD_BYTES: usize = 48 << 20;
const MAX_ALLOCATIONS: usize = 256;

/// Oldest first. It is only ever taken with `try_lock`, because a child that was forked while it was held would wait
/// for ever.
static POOL: Mutex<Vec<Allocation>> = Mutex::new(Vec::new());
/// Whether a result larger than the pool has been dropped before. The first one is freed whole, since it may be the
/// only one, and its head would take up most of the pool.
static HAS_SEEN_OVERSIZED: AtomicBool = AtomicBool::new(false);

/// Whether `size` bytes fit in an allocation, and waste little of it.
pub fn fits_closely(size: usize, capacity: usize) -> bool {
    (size..=size.saturating_add(size / 8)).contains(&capacity)
}

pub fn take(size: usize) -> Option<Allocation> {
    if size < MIN_BYTES {
        return None;
    }
    let wanted = if size > MAX_BYTES { OVERSIZED_HEAD_BYTES } else { size };
    let mut allocation = {
        let mut pool = POOL.try_lock().ok()?;
        let index = pool.iter().rposition(|kept| fits_closely(wanted, kept.capacity()))?;
        pool.remove(index)
    };
    (wanted == size || allocation.resize(size)).then_some(allocation)
}

pub fn give(mut allocation: Allocation) {
    if allocation.capacity() > MAX_BYTES && HAS_SEEN_OVERSIZED.swap(true, Relaxed) {
        allocation.resize(OVERSIZED_HEAD_BYTES);
    }
    if !(MIN_BYTES..=MAX_BYTES).contains(&allocation.capacity()) {
        return;
    }
    let Ok(mut pool) = POOL.try_lock() else { return };
    pool.push(allocation);
    let mut bytes: usize = pool.iter().map(Allocation::capacity).sum();
    while pool.len() > MAX_ALLOCATIONS || bytes > MAX_BYTES {
        bytes -= pool.remove(0).capacity();
    }
}

/// Frees everything in the pool, and returns how many bytes that was.
pub fn release_pool() -> usize {
    let Ok(mut pool) = POOL.try_lock() else { return 0 };
    pool.drain(..).map(|allocation| allocation.capacity()).sum()
}
