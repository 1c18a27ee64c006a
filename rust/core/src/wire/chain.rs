//! Bytes that lie in several allocations, so that the choices of a reply can have their first rows in common.

use std::ops::Range;

use crate::View;

/// Views that are read one after the other. Of each, only so many of the first bytes belong to the chain.
#[derive(Clone, Default)]
pub struct ViewChain(Vec<(View, usize)>);

impl ViewChain {
    pub fn followed_by(mut self, view: View) -> Self {
        let len = view.bytes().len();
        self.0.push((view, len));
        self
    }

    /// The chain of the first `len` bytes, in the same memory.
    pub fn prefix(&self, len: usize) -> Self {
        Self(self.spans(0..len).map(|(view, span)| (view.clone(), span.end)).collect())
    }

    /// The offset at which the last view begins.
    pub fn last_start(&self) -> usize {
        self.0.iter().rev().skip(1).map(|(_, len)| len).sum()
    }

    /// Whether no row of this size lies partly in one view and partly in the next.
    pub fn is_cut_between_rows(&self, row_bytes: usize) -> bool {
        self.0.iter().rev().skip(1).all(|(_, len)| len.is_multiple_of(row_bytes))
    }

    /// Each view that holds some of `range`, with the part of the view that does.
    pub fn spans(&self, range: Range<usize>) -> impl Iterator<Item = (&View, Range<usize>)> {
        let mut end = 0;
        self.0.iter().filter_map(move |(view, len)| {
            let start = end;
            end += len;
            let span = range.start.saturating_sub(start)..range.end.min(end).saturating_sub(start);
            (!span.is_empty()).then_some((view, span))
        })
    }

    pub fn slices(&self, range: Range<usize>) -> impl Iterator<Item = &[u8]> {
        self.spans(range).map(|(view, span)| &view.bytes()[span])
    }

    /// Fills `out` from `offset`. Panics if that range is out of bounds.
    pub fn copy_to(&self, offset: usize, mut out: &mut [u8]) {
        for slice in self.slices(offset..offset + out.len()) {
            out.split_off_mut(..slice.len()).expect("the slices lie within the range").copy_from_slice(slice);
        }
        assert!(out.is_empty(), "read past the end of decoded ids");
    }

    /// The address of the last of the first `len` bytes, if there is one.
    ///
    /// A chain only ever borrows a prefix of another. So if this is the same for two chains, all their first `len`
    /// bytes are the same memory.
    pub fn prefix_address(&self, len: usize) -> Option<usize> {
        self.slices(len.checked_sub(1)?..len).next().map(|byte| byte.as_ptr().addr())
    }
}
