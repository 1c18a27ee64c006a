//! A record that some rows are not missing, made once so that `shard` need not search them on every call.
//!
//! Whether a row is missing depends on the layout, which is often unknown when the row is decoded. So the record
//! states something weaker that needs no layout: the row's last cell is *routed*, which is to say neither all -1 nor
//! all zeros. Under any layout whose last column is an MoE layer, such a row is not missing. Under any other layout,
//! the record is ignored and the rows are searched.
//!
//! The record names its rows by their addresses, and is kept with memory that cannot change. So it holds for every
//! view of that memory, however the view was made, and cannot be applied to other rows by mistake.

use std::ops::Range;

use crate::{IdType, Shape};

/// Consecutive rows in memory, each with a routed last cell.
#[derive(Clone)]
pub struct RoutedRows {
    addresses: Range<usize>,
    format: RowFormat,
}

/// How the bytes of a row are read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RowFormat {
    layers: usize,
    top_k: usize,
    id_type: IdType,
}

impl RowFormat {
    pub fn new(shape: Shape, id_type: IdType) -> Self {
        Self { layers: shape.layers(), top_k: shape.top_k(), id_type }
    }

    pub(crate) fn cell_bytes(self) -> usize {
        self.top_k * self.id_type.width()
    }

    pub(crate) fn row_bytes(self) -> usize {
        self.layers * self.cell_bytes()
    }

    /// Whether the last cell of `row` is routed. To be safe, a uint8 cell of only 255 counts as -1.
    #[inline]
    pub(crate) fn is_routed(self, row: &[u8]) -> bool {
        let cell = &row[row.len() - self.cell_bytes()..];
        let is_all = |value: u8| cell.iter().all(|&byte| byte == value);
        // One load decides for nearly every real row.
        cell.first_chunk().is_some_and(|&word| ![0, u64::MAX].contains(&u64::from_ne_bytes(word)))
            // With one expert for each token, a zero is expert 0.
            || !(is_all(u8::MAX) || (self.top_k > 1 && is_all(0)))
    }

    /// How many of `rows` come before the first one that is not routed.
    pub(crate) fn count_routed(self, rows: &[u8]) -> usize {
        rows.chunks_exact(self.row_bytes()).take_while(|row| self.is_routed(row)).count()
    }
}

impl RoutedRows {
    /// Looks at each row of `bytes`, up to the first one that is not routed.
    pub fn find(bytes: &[u8], format: RowFormat) -> Self {
        Self::first(format.count_routed(bytes), bytes, format)
    }

    /// Records that the first `rows` rows of `bytes` are routed.
    pub(crate) fn first(rows: usize, bytes: &[u8], format: RowFormat) -> Self {
        let start = bytes.as_ptr().addr();
        Self { addresses: start..start + rows * format.row_bytes(), format }
    }

    /// How many rows from this address on are known to be routed, if they are read in this format.
    pub fn rows_from(&self, address: usize, format: RowFormat) -> usize {
        let is_a_row = format == self.format
            && self.addresses.contains(&address)
            && (address - self.addresses.start).is_multiple_of(format.row_bytes());
        if is_a_row { (self.addresses.end - address) / format.row_bytes() } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_record_holds_only_for_its_own_rows_in_its_own_format() {
        let format = |layers, top_k| RowFormat::new(Shape::new(0, layers, top_k).unwrap(), IdType::I16);
        let ids: [[i16; 4]; 5] = [[0, 0, 0, 1], [1, 2, -1, 0], [1, 2, 3, 4], [1, 2, 0, 0], [1, 2, 3, 4]];
        let bytes: &[u8] = bytemuck::cast_slice(&ids);
        let (routed, start) = (RoutedRows::find(bytes, format(2, 2)), bytes.as_ptr().addr());
        assert_eq!([0, 8, 16, 24, 32].map(|offset| routed.rows_from(start + offset, format(2, 2))), [3, 2, 1, 0, 0]);
        assert_eq!(routed.rows_from(start + 4, format(2, 2)), 0);
        assert_eq!(routed.rows_from(start, format(1, 2)), 0);
        assert_eq!(format(4, 1).count_routed(bytes), 5);
    }
}
