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

/// Widens or narrows `from` into `to`, and gives the extremes of `from` for the range check.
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
