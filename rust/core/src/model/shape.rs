//! `[tokens, layers, top_k]`, with its arithmetic checked once, at construction.

use std::fmt;

use crate::{Result, fail};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    rows: usize,
    layers: usize,
    top_k: usize,
}

/// Leaves room to count the bytes or base64 characters of the widest id type without overflow.
const MAX_IDS: usize = usize::MAX / 32;

/// The most ids in a row of a shape without rows.
const MAX_EMPTY_ROW_IDS: usize = 1 << 20;

impl Shape {
    pub fn new(rows: usize, layers: usize, top_k: usize) -> Result<Self> {
        let shape = Self { rows, layers, top_k };
        if layers == 0 || top_k == 0 {
            fail!(Format, "shape needs at least one layer and one expert per token, got {shape}");
        }
        match layers.checked_mul(top_k).and_then(|row| row.checked_mul(rows.max(1))) {
            Some(ids) if ids <= MAX_IDS => Ok(shape),
            _ => fail!(Format, "shape {shape} is too large: its size overflows"),
        }
    }

    pub fn from_dims(dims: &[usize]) -> Result<Self> {
        match *dims {
            [rows, layers, top_k] => Self::new(rows, layers, top_k),
            _ => fail!(Format, "shape must be [tokens, layers, top_k], got rank {}", dims.len()),
        }
    }

    /// The shape of a result with these columns.
    pub fn with_rows(self, rows: usize) -> Result<Self> {
        Self::new(rows, self.layers, self.top_k).map_err(|error| crate::error!(Limit, "{error}"))
    }

    /// Refuses a huge row size if there are no rows. An empty text matches any such shape, so a few bytes of input
    /// could otherwise ask for gigabytes of filler or of counters.
    pub fn check_row_size(self) -> Result<()> {
        if self.rows == 0 && self.row_ids() > MAX_EMPTY_ROW_IDS {
            fail!(
                Limit { field: "shape", expected: MAX_EMPTY_ROW_IDS, got: self.row_ids() },
                "shape {self} has no rows, so layers times top_k may be at most {MAX_EMPTY_ROW_IDS}"
            );
        }
        Ok(())
    }

    pub fn rows(self) -> usize {
        self.rows
    }

    pub fn layers(self) -> usize {
        self.layers
    }

    pub fn top_k(self) -> usize {
        self.top_k
    }

    pub fn dims(self) -> (usize, usize, usize) {
        (self.rows, self.layers, self.top_k)
    }

    pub fn row_ids(self) -> usize {
        self.layers * self.top_k
    }

    pub fn ids(self) -> usize {
        self.rows * self.row_ids()
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "[{}, {}, {}]", self.rows, self.layers, self.top_k)
    }
}
