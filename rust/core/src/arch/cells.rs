//! Loops over cells, which are the `top_k` ids of one token in one layer.

use multiversion::multiversion;

use crate::Result;

/// A quick test that all ids are in range and that no MoE cell repeats one.
pub struct CleanCheck {
    /// For each id, how many follow it in its cell. Zero throughout a dense layer's cell.
    followers: Vec<u16>,
    top_k: usize,
    num_experts: u16,
}

impl CleanCheck {
    /// `is_moe` has a flag for each cell of a block, and must not be empty. Longer blocks repeat them.
    pub fn new(is_moe: impl Iterator<Item = bool>, top_k: usize, num_experts: usize) -> Result<Self> {
        let mut followers = Vec::new();
        for is_moe in is_moe {
            followers.try_reserve(top_k)?;
            followers.extend((0..top_k).rev().map(|count| count as u16 * u16::from(is_moe)));
        }
        Ok(Self { followers, top_k, num_experts: num_experts as u16 })
    }

    pub fn passes(&self, ids: &[i16]) -> bool {
        ids.chunks(self.followers.len()).all(|ids| is_clean(ids, &self.followers, self.top_k, self.num_experts))
    }
}

/// The block is compared with itself at every distance below `top_k`, which vectorises whatever `top_k` is.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
fn is_clean(ids: &[i16], followers: &[u16], top_k: usize, num_experts: u16) -> bool {
    // As unsigned, -1 is above every expert.
    let highest = ids.iter().fold(0, |highest, &id| highest.max(id as u16));
    let mut nearest = u16::MAX;
    for distance in 1..top_k {
        for ((&id, &other), &followers) in ids.iter().zip(&ids[distance..]).zip(followers) {
            let outside_cell = (distance as u16).saturating_sub(followers);
            nearest = nearest.min((id ^ other) as u16 | outside_cell);
        }
    }
    highest < num_experts && nearest != 0
}

/// Turns rows of `width` ids into `[starts, rows, top_k]`: the cell at each start, from every row.
pub fn pick_cells(rows: &[i16], width: usize, starts: &[usize], top_k: usize, out: &mut [i16]) {
    // With a constant length, copying a cell is a move or two and not a call.
    match top_k {
        1 => pick(rows, width, starts, 1, out),
        2 => pick(rows, width, starts, 2, out),
        4 => pick(rows, width, starts, 4, out),
        6 => pick(rows, width, starts, 6, out),
        8 => pick(rows, width, starts, 8, out),
        10 => pick(rows, width, starts, 10, out),
        _ => pick(rows, width, starts, top_k, out),
    }
}

#[inline(always)]
fn pick(rows: &[i16], width: usize, starts: &[usize], top_k: usize, out: &mut [i16]) {
    for (&start, out) in starts.iter().zip(out.chunks_exact_mut(rows.len() / width * top_k)) {
        for (row, cell) in rows.chunks_exact(width).zip(out.chunks_exact_mut(top_k)) {
            cell.copy_from_slice(&row[start..start + top_k]);
        }
    }
}
