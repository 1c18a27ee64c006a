//! A few dropped results, kept so that the next call need not fault in fresh pages.

use std::sync::Mutex;

use super::allocation::Allocation;

const SMALLEST: usize = 64 << 10;
const MOST_BYTES: usize = 64 << 20;
const MOST_ALLOCATIONS: usize = 256;

/// Oldest first. Only ever taken with `try_lock`: a child forked while it was held must not wait.
static POOL: Mutex<Vec<Allocation>> = Mutex::new(Vec::new());

/// Whether `size` bytes use enough of an allocation to be worth keeping in it.
pub fn fills(size: usize, capacity: usize) -> bool {
    (size..=size.saturating_add(size / 8)).contains(&capacity)
}

pub fn take(size: usize) -> Option<Allocation> {
    if size < SMALLEST {
        return None;
    }
    let mut pool = POOL.try_lock().ok()?;
    let index = pool.iter().rposition(|allocation| fills(size, allocation.capacity()))?;
    Some(pool.remove(index))
}

pub fn give(allocation: Allocation) {
    if !(SMALLEST..=MOST_BYTES).contains(&allocation.capacity()) {
        return;
    }
    let Ok(mut pool) = POOL.try_lock() else { return };
    if pool.try_reserve(1).is_ok() {
        pool.push(allocation);
    }
    let mut bytes: usize = pool.iter().map(Allocation::capacity).sum();
    while pool.len() > MOST_ALLOCATIONS || bytes > MOST_BYTES {
        bytes -= pool.remove(0).capacity();
    }
}

/// Frees all that is kept, and says how many bytes that was.
pub fn release_pool() -> usize {
    let Ok(mut pool) = POOL.try_lock() else { return 0 };
    pool.drain(..).map(|allocation| allocation.capacity()).sum()
}
