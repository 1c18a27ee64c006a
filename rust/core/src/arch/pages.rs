//! What only some systems can do with mapped memory.

use std::ops::Range;

use memmap2::MmapMut;

/// Asks for huge pages. If the system says no, the pages stay small.
pub fn advise_huge_pages(map: &MmapMut, range: Range<usize>) {
    #[cfg(target_os = "linux")]
    let _ = map.advise_range(memmap2::Advice::HugePage, range.start, range.len());
    #[cfg(not(target_os = "linux"))]
    let _ = (map, range);
}

/// Resizes an anonymous map without copying it, though its address may change. False if the system cannot.
pub fn resize_in_place(map: &mut MmapMut, size: usize) -> bool {
    #[cfg(target_os = "linux")]
    {
        // SAFETY: no file backs an anonymous map, so every byte of the new size exists. The `&mut` shows
        // that nothing points into the map while it moves.
        unsafe { map.remap(size, memmap2::RemapOptions::new().may_move(true)) }.is_ok()
    }
    #[cfg(not(target_os = "linux"))]
    {
        let _ = (map, size);
        false
    }
}
