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

/// Counts the commas in digits and commas, all but the last byte of `text`. `None` for any other byte, for two
/// commas in a row, and for a number after a comma that has a leading zero.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
pub fn count_commas(text: &[u8]) -> Option<usize> {
    let (mut commas, mut is_faulty) = (0, !matches!(text, [.., b'0'..=b'9', _]));
    // In chunks, so that each one's count fits a byte and many bytes fit a vector.
    for start in (0..text.len().saturating_sub(2)).step_by(224) {
        let chunk = &text[start..text.len().min(start + 226)];
        let (mut count, mut faults) = (0u8, 0u8);
        for ((&byte, &next), &after) in chunk.iter().zip(&chunk[1..]).zip(&chunk[2..]) {
            let is_comma = byte == b',';
            let is_bad_number = (next == b',') | ((next == b'0') & after.is_ascii_digit());
            count += u8::from(is_comma);
            faults |= u8::from(!(is_comma | byte.is_ascii_digit()) | (is_comma & is_bad_number));
        }
        commas += usize::from(count);
        is_faulty |= faults != 0;
    }
    (!is_faulty).then_some(commas)
}
