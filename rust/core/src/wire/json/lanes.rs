//! Looks at many bytes at once. A mask has one bit for each byte, with the first byte in the lowest bit.

use wide::u8x16;

/// `LANES` times 16 bytes of text. Past the end of the text they are zero, which is never valid in JSON.
#[derive(Clone, Copy)]
pub struct Lanes<const LANES: usize>([u8x16; LANES]);

impl<const LANES: usize> Lanes<LANES> {
    pub const BYTES: usize = 16 * LANES;

    #[inline(always)]
    pub fn of(text: &[u8]) -> Self {
        match text.as_chunks::<16>().0.first_chunk::<LANES>() {
            Some(lanes) => Self::new(lanes),
            None => Self::padded(text),
        }
    }

    #[cold]
    fn padded(text: &[u8]) -> Self {
        let mut lanes = [[0; 16]; LANES];
        lanes.as_flattened_mut()[..text.len()].copy_from_slice(text);
        Self::new(&lanes)
    }

    #[inline(always)]
    fn new(bytes: &[[u8; 16]; LANES]) -> Self {
        let mut lanes = [u8x16::ZERO; LANES];
        lanes.iter_mut().zip(bytes).for_each(|(lane, bytes)| *lane = u8x16::from(*bytes));
        Self(lanes)
    }

    #[inline(always)]
    fn mask(self, test: impl Fn(u8x16) -> u8x16) -> u64 {
        (0..LANES).fold(0, |mask, lane| mask | u64::from(test(self.0[lane]).to_bitmask()) << (16 * lane))
    }

    #[inline(always)]
    pub fn equal_to(self, byte: u8) -> u64 {
        self.mask(|lane| lane.simd_eq(u8x16::splat(byte)))
    }

    /// Given `{`, finds `{` and `[`. Given `}`, finds `}` and `]`. Each pair differs only in bit 0x20.
    #[inline(always)]
    pub fn brackets(self, brace: u8) -> u64 {
        self.mask(|lane| (lane | u8x16::splat(0x20)).simd_eq(u8x16::splat(brace)))
    }

    #[inline(always)]
    pub fn digits(self) -> u64 {
        self.mask(|lane| at_most(lane - u8x16::splat(b'0'), 9))
    }

    /// The bytes that cannot stand for themselves in a string: quotes, backslashes and control characters.
    #[inline(always)]
    pub fn string_stops(self) -> u64 {
        self.mask(|lane| lane.simd_eq(u8x16::splat(b'"')) | lane.simd_eq(u8x16::splat(b'\\')) | at_most(lane, 0x1f))
    }
}

#[inline(always)]
fn at_most(lane: u8x16, highest: u8) -> u8x16 {
    lane.min(u8x16::splat(highest)).simd_eq(lane)
}

/// A mask of the first `count` bytes, for a count below 64.
#[inline(always)]
pub fn first(count: u32) -> u64 {
    (1 << count) - 1
}
