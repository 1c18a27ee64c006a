//! Finds the end of an arriving list or object that can hold no routing text, 64 bytes at a time.
//!
//! Logprobs and token ids are most of the JSON around the routing, and only their brackets and quotes matter here.

use crate::Result;
use crate::wire::json::lanes::Lanes;
use crate::wire::json::too_deep;

pub struct Nesting {
    /// How many brackets are open.
    depth: usize,
    max_depth: usize,
    in_string: bool,
    /// Whether the last byte was a backslash that escapes the next one.
    is_escaped: bool,
    /// How many lists or objects have ended directly within the outermost one.
    pub items: usize,
}

impl Nesting {
    /// Begins after the opening bracket.
    pub fn new(max_depth: usize) -> Self {
        Self { depth: 1, max_depth, in_string: false, is_escaped: false, items: 0 }
    }

    /// If the closing bracket is in `piece`, returns the offset just past it.
    pub fn follow(&mut self, piece: &[u8]) -> Result<Option<usize>> {
        for (index, block) in piece.chunks(64).enumerate() {
            let lanes = Lanes::<4>::of(block);
            let quotes = lanes.equal_to(b'"') & !self.escaped(lanes.equal_to(b'\\'), block.len());
            let outside = !self.within_strings(quotes);
            let openings = lanes.brackets(b'{') & outside;
            let mut brackets = openings | lanes.brackets(b'}') & outside;
            while brackets != 0 {
                let offset = brackets.trailing_zeros() as usize;
                self.depth = self.depth + 2 * (openings >> offset & 1) as usize - 1;
                self.items += usize::from(self.depth == 1);
                if self.depth == 0 {
                    return Ok(Some(64 * index + offset + 1));
                }
                if self.depth > self.max_depth {
                    return Err(too_deep());
                }
                brackets &= brackets - 1;
            }
        }
        Ok(None)
    }

    /// A mask of the bytes that a backslash escapes, in a block of `length` bytes.
    fn escaped(&mut self, mut backslashes: u64, length: usize) -> u64 {
        let mut escaped = u64::from(std::mem::take(&mut self.is_escaped));
        backslashes &= !escaped;
        while backslashes != 0 {
            let offset = backslashes.trailing_zeros();
            self.is_escaped = offset as usize + 1 == length;
            escaped |= 2 << offset;
            backslashes &= !(3 << offset);
        }
        escaped
    }

    /// A mask of the bytes that have an odd number of quotes before them.
    fn within_strings(&mut self, quotes: u64) -> u64 {
        let first = quotes ^ u64::from(self.in_string);
        let within = [1, 2, 4, 8, 16, 32].iter().fold(first, |parity, shift| parity ^ parity << shift);
        self.in_string = within >> 63 == 1;
        within
    }
}
