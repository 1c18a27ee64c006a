//! Collects routing that was sent as nested lists. The caller walks the lists, and pushes one id at a time.

use std::sync::Arc;

use crate::model::fallible::try_push;
use crate::model::ids::MISSING;
use crate::wire::source::Encoding;
use crate::{Form, IdType, Result, Shape, Source, fail};

#[derive(Default)]
pub struct NestedLists {
    ids: Vec<i16>,
    /// -1 and [`Self::NO_ROUTER`] have the same 16 bits, so lists can hold only one of the two.
    has_missing: bool,
    has_no_router: bool,
    rows: usize,
    /// How many layers the current row has so far, and how many ids its current layer has.
    open: (usize, usize),
    /// Set by the first row and the first layer.
    layers: Option<usize>,
    top_k: Option<usize>,
}

impl NestedLists {
    /// What LMDeploy leaves in a dense layer. Decoding reads it as zero there, and refuses it elsewhere.
    pub const NO_ROUTER: u16 = u16::MAX;

    pub fn place(&self) -> String {
        format!("position {}, layer {} of the lists", self.rows, self.open.0)
    }

    #[inline]
    pub fn push(&mut self, id: i64) -> Result<()> {
        let Ok(id @ 0..) = i16::try_from(id) else { return self.push_marker(id) };
        self.open.1 += 1;
        try_push(&mut self.ids, id)
    }

    fn push_marker(&mut self, id: i64) -> Result<()> {
        if id == MISSING.into() && !self.has_no_router {
            self.has_missing = true;
        } else if id == Self::NO_ROUTER.into() && !self.has_missing {
            self.has_no_router = true;
        } else {
            // If the lists hold both -1 and 65535, blame 65535, since -1 is valid anywhere.
            let id = if id == MISSING.into() { Self::NO_ROUTER.into() } else { id };
            fail!(
                Invalid { got: id, position: self.rows },
                "expert id {id} at {} is out of range: expected -1 to {}",
                self.place(),
                i16::MAX
            );
        }
        self.open.1 += 1;
        try_push(&mut self.ids, MISSING)
    }

    pub fn end_layer(&mut self) -> Result<()> {
        let (layers, slots) = self.open;
        let top_k = *self.top_k.get_or_insert(slots);
        if slots != top_k {
            fail!(
                Format { expected: top_k, got: slots, position: self.rows },
                "ragged lists: expected {top_k} ids at {}, got {slots}",
                self.place()
            );
        }
        self.open = (layers + 1, 0);
        Ok(())
    }

    pub fn end_row(&mut self) -> Result<()> {
        let (seen, _) = std::mem::take(&mut self.open);
        let layers = *self.layers.get_or_insert(seen);
        if seen != layers {
            fail!(
                Format { expected: layers, got: seen, position: self.rows },
                "ragged lists: expected {layers} layers in row {}, got {seen}",
                self.rows
            );
        }
        self.rows += 1;
        Ok(())
    }

    /// An empty list does not show its layers and top_k, so it takes them from `empty`.
    pub fn finish(self, field: &str, empty: Option<Shape>) -> Result<Source> {
        let shape = match (self.layers, empty) {
            (Some(layers), _) => Shape::new(self.rows, layers, self.top_k.unwrap_or(0))?,
            (None, Some(columns)) => columns.with_rows(0)?,
            (None, None) => fail!(Format { remedy: "layout" }, "an empty list states no shape"),
        };
        let id_type = if self.has_no_router { IdType::U16 } else { IdType::I16 };
        Source::new(field, Form::Lists, shape, id_type, Arc::new(self.ids), Encoding::Raw)
    }
}
