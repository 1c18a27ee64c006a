//! Plain loops. Each is compiled once for every vector width, and picked when it is called.

use multiversion::multiversion;

use crate::model::ids::Id;

/// The smallest and the largest id.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
pub fn extremes<T: Id>(ids: &[T]) -> (T, T) {
    let (mut low, mut high) = (T::MAX, T::MIN);
    for &id in ids {
        low = low.min(id);
        high = high.max(id);
    }
    (low, high)
}

/// Widens or narrows `from` into `to`, and returns the extremes of `from` for the range check.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
pub fn convert<S: Id, D: Id>(from: &[S], to: &mut [D]) -> (S, S) {
    let (mut low, mut high) = (S::MAX, S::MIN);
    for (slot, &id) in to.iter_mut().zip(from) {
        low = low.min(id);
        high = high.max(id);
        *slot = D::from_i16(id.to_i16());
    }
    (low, high)
}

/// Whether all ids are below `num_experts`, and no cell repeats one. `followers` is as in `CellCheck`.
///
/// The block is compared with itself at every distance below `top_k`, which vectorises whatever `top_k` is.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
pub(super) fn cells_are_valid(ids: &[i16], followers: &[u16], top_k: usize, num_experts: u16) -> bool {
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
