//! An allocator that lets a failed small allocation end in `MemoryError`, and not in an abort.
//!
//! Large allocations are made with `try_reserve`. But `Box`, `Arc` and `String` cannot report failure,
//! and PyO3 needs them even to raise an error. So when the system refuses a small allocation, it comes
//! from a static reserve. A loop that allocates for each item calls [`check`], and stops long before
//! the reserve runs out.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::UnsafeCell;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use routed_experts_core::Result;

const SLOTS: usize = 256;
const SLOT_BYTES: usize = 4 << 10;
/// glibc grows its heap by up to 1 MiB at once. With less than that left, it can map a mid-sized block and
/// still refuse every small one.
const ENOUGH_BYTES: usize = 2 << 20;

#[repr(align(64))]
struct Slots(UnsafeCell<[[u8; SLOT_BYTES]; SLOTS]>);

// SAFETY: a slot is only reached through the pointer given to the one thread that set its flag in `TAKEN`.
unsafe impl Sync for Slots {}

/// All zeros, so that it takes no room in the file, and no memory until it is used.
static RESERVE: Slots = Slots(UnsafeCell::new([[0; SLOT_BYTES]; SLOTS]));
static TAKEN: [AtomicBool; SLOTS] = [const { AtomicBool::new(false) }; SLOTS];
static RAN_OUT: AtomicBool = AtomicBool::new(false);

/// Fails if the reserve has been needed, and memory is still short.
pub fn check() -> Result<()> {
    if RAN_OUT.load(Relaxed) {
        // Without `black_box`, the compiler may leave out an allocation that is never used.
        std::hint::black_box(&mut Vec::<u8>::new()).try_reserve_exact(ENOUGH_BYTES)?;
        RAN_OUT.store(false, Relaxed);
    }
    Ok(())
}

#[cold]
fn take_slot(layout: Layout) -> *mut u8 {
    if layout.size() > SLOT_BYTES || layout.align() > align_of::<Slots>() {
        return ptr::null_mut();
    }
    RAN_OUT.store(true, Relaxed);
    let slot = TAKEN.iter().position(|taken| !taken.swap(true, Acquire));
    slot.map_or(ptr::null_mut(), |slot| RESERVE.0.get().cast::<u8>().wrapping_add(slot * SLOT_BYTES))
}

fn slot_of(memory: *mut u8) -> Option<usize> {
    Some(memory.addr().wrapping_sub(RESERVE.0.get().addr()) / SLOT_BYTES).filter(|&slot| slot < SLOTS)
}

struct WithReserve;

#[global_allocator]
static ALLOCATOR: WithReserve = WithReserve;

// SAFETY: memory comes from `System`, or is a free slot that is large enough and aligned. Its address tells
// which, so it goes back to where it came from.
unsafe impl GlobalAlloc for WithReserve {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: our caller keeps the same contract.
        let memory = unsafe { System.alloc(layout) };
        if memory.is_null() { take_slot(layout) } else { memory }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: our caller keeps the same contract.
        let mut memory = unsafe { System.alloc_zeroed(layout) };
        if memory.is_null() {
            memory = take_slot(layout);
            if !memory.is_null() {
                // SAFETY: the slot is ours, and holds `layout.size()` bytes.
                unsafe { memory.write_bytes(0, layout.size()) }
            }
        }
        memory
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        match slot_of(memory) {
            Some(slot) => TAKEN[slot].store(false, Release),
            // SAFETY: what is not a slot came from `System`, with this layout.
            None => unsafe { System.dealloc(memory, layout) },
        }
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        if slot_of(memory).is_none() {
            // SAFETY: what is not a slot came from `System`, and our caller keeps the same contract.
            let moved = unsafe { System.realloc(memory, layout, size) };
            if !moved.is_null() {
                return moved;
            }
        }
        // SAFETY: the caller promises that `size` makes a valid layout. `memory` is still allocated, so the
        // new block is apart from it, and both hold the bytes that are copied.
        unsafe {
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                ptr::copy_nonoverlapping(memory, moved, layout.size().min(size));
                self.dealloc(memory, layout);
            }
            moved
        }
    }
}
