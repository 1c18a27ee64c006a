//! Memory from the system. Faulting in fresh pages costs more than decoding into them, so large
//! allocations ask for huge pages.

use memmap2::MmapMut;

use crate::arch::{ALIGNMENT, advise_huge_pages, resize_in_place};

const HUGE_PAGE: usize = 2 << 20;
/// Smaller allocations come from the heap.
const MAP_FROM: usize = 2 * HUGE_PAGE;

enum Backing {
    Heap(Vec<u8>),
    Mapped(MmapMut),
}

/// Bytes that begin at a multiple of [`ALIGNMENT`].
pub struct Allocation {
    backing: Backing,
    offset: usize,
    capacity: usize,
}

impl Allocation {
    pub const EMPTY: Self = Self { backing: Backing::Heap(Vec::new()), offset: 0, capacity: 0 };

    pub fn new(size: usize) -> Option<Self> {
        if size < MAP_FROM {
            let heap: Vec<u8> = bytemuck::try_zeroed_vec(size + ALIGNMENT).ok()?;
            let offset = heap.as_ptr().addr().wrapping_neg() % ALIGNMENT;
            return Some(Self { backing: Backing::Heap(heap), offset, capacity: size });
        }
        // The last huge page is only worth having if little of it goes unused.
        let rounded = size.checked_next_multiple_of(HUGE_PAGE)?;
        let capacity = if rounded - size <= size / 16 { rounded } else { size };
        let map = MmapMut::map_anon(capacity.checked_add(HUGE_PAGE)?).ok()?;
        let offset = map.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
        advise_huge_pages(&map, offset..offset + capacity - capacity % HUGE_PAGE);
        Some(Self { backing: Backing::Mapped(map), offset, capacity })
    }

    /// An allocation that [`Self::resize`] can grow. Linux only grows a map that has the same `madvise` flags
    /// throughout, so all of it asks for huge pages.
    pub fn resizable(size: usize) -> Option<Self> {
        if size < HUGE_PAGE / 2 {
            return Self::new(size);
        }
        let capacity = size.checked_next_multiple_of(HUGE_PAGE)?;
        let map = MmapMut::map_anon(capacity).ok()?;
        advise_huge_pages(&map, 0..capacity);
        Some(Self { backing: Backing::Mapped(map), offset: 0, capacity })
    }

    /// Grows or shrinks to `size` bytes without copying. Returns false if that is not possible.
    pub fn resize(&mut self, size: usize) -> bool {
        let Backing::Mapped(map) = &mut self.backing else { return false };
        // Whole huge pages keep a growing map aligned to them when it moves.
        let capacity = if size > self.capacity { size.next_multiple_of(HUGE_PAGE) } else { size };
        let is_resized = size >= HUGE_PAGE / 2 && resize_in_place(map, self.offset + capacity);
        if is_resized {
            self.capacity = capacity;
        }
        is_resized
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn bytes(&self) -> &[u8] {
        let all: &[u8] = match &self.backing {
            Backing::Heap(heap) => heap,
            Backing::Mapped(map) => map,
        };
        &all[self.offset..][..self.capacity]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let all: &mut [u8] = match &mut self.backing {
            Backing::Heap(heap) => heap,
            Backing::Mapped(map) => map,
        };
        &mut all[self.offset..][..self.capacity]
    }
}
