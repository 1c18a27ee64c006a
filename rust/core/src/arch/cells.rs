//! A quick test of many cells at once. A cell is the `top_k` ids of one token in one layer.

use super::Top8;
use super::loops::cells_are_valid;
use crate::Result;

/// Tests that all ids are in range and that no MoE cell repeats one.
pub struct CellCheck {
    /// For each id, how many follow it in its cell, and so must differ from it. Zero in a dense layer.
    followers: Vec<u16>,
    top_k: usize,
    num_experts: u16,
    kernel: Option<Top8>,
}

impl CellCheck {
    /// `is_moe` has a flag for each cell of a row, and must not be empty. The check is fastest for about `rows` rows
    /// at a time.
    pub fn new(is_moe: impl Iterator<Item = bool>, rows: usize, top_k: usize, num_experts: usize) -> Result<Self> {
        let mut followers = Vec::new();
        for is_moe in is_moe {
            followers.try_reserve(top_k)?;
            followers.extend((0..top_k).rev().map(|count| count as u16 * u16::from(is_moe)));
        }
        let once = followers.len();
        followers.try_reserve_exact(once * rows.saturating_sub(1))?;
        (1..rows).for_each(|_| followers.extend_from_within(..once));
        Ok(Self { followers, top_k, num_experts: num_experts as u16, kernel: Top8::detect(top_k) })
    }

    pub fn passes(&self, ids: &[i16]) -> bool {
        ids.chunks(self.followers.len()).all(|ids| match self.kernel {
            Some(kernel) => kernel.cells_are_valid(ids, &self.followers, self.num_experts),
            None => cells_are_valid(ids, &self.followers, self.top_k, self.num_experts),
        })
    }
}
