//! Finds the first rows that a choice has in common with an earlier choice of the same reply.
//!
//! A server repeats the prompt's rows in every choice of a group. They are usually equal, but that is never assumed:
//! each choice is compared, and has rows of its own from the first one that differs.

use std::sync::Arc;

use crate::Source;
use crate::wire::chain::ViewChain;

/// A choice is compared with at most this many, the first and the latest, so that the work stays linear.
const MAX_COMPARED: usize = 64;

/// The ids of a choice that has been decoded.
pub struct EarlierChoice {
    pub ids: ViewChain,
    pub row_bytes: usize,
    /// How many bytes of `ids` are the choice's whole rows.
    pub len: usize,
    /// What the ids were decoded from, if that is still there to compare with.
    pub source: Option<Source>,
}

#[derive(Default)]
pub struct EarlierChoices(Vec<Arc<EarlierChoice>>);

impl EarlierChoices {
    pub fn push(&mut self, choice: EarlierChoice) {
        if self.0.len() == MAX_COMPARED {
            self.0.remove(1);
        }
        self.0.push(Arc::new(choice));
    }

    /// Begins to compare a new choice. `None` if no earlier one has rows of this size.
    pub fn compare(&self, row_bytes: usize) -> Option<CommonPrefix> {
        let alike = self.0.iter().filter(|choice| choice.row_bytes == row_bytes && choice.len > 0);
        let candidates: Vec<_> = alike.cloned().collect();
        (!candidates.is_empty()).then_some(CommonPrefix { candidates, row_bytes, len: 0 })
    }
}

/// A comparison in progress, which takes the new choice's rows in order.
pub struct CommonPrefix {
    /// The earlier choices that have matched so far, oldest first. Never empty.
    candidates: Vec<Arc<EarlierChoice>>,
    pub row_bytes: usize,
    /// How many bytes have matched. Always whole rows.
    pub len: usize,
}

impl CommonPrefix {
    /// The oldest of the earlier choices that have matched so far.
    pub fn leader(&self) -> &EarlierChoice {
        &self.candidates[0]
    }

    pub fn is_led_by(&self, source: &Source) -> bool {
        self.leader().source.as_ref().is_some_and(|leader| Arc::ptr_eq(&leader.memory, &source.memory))
    }

    /// The rows that have matched, in the earlier choices' memory.
    pub fn ids(&self) -> ViewChain {
        self.leader().ids.prefix(self.len)
    }

    /// Takes the next whole rows, and returns how many of their bytes matched. If not all did, the prefix has ended.
    pub fn extend(&mut self, rows: &[u8]) -> usize {
        // Most candidates hold these rows in the same memory as the one before, and need no comparison of their own.
        let mut previous = (None, 0);
        let matched_by = |choice: &Arc<EarlierChoice>| {
            let end = choice.len.min(self.len + rows.len());
            let memory = Some((choice.ids.prefix_address(end), end));
            if previous.0 != memory {
                let equal = equal_bytes(choice.ids.slices(self.len..end), rows);
                previous = (memory, equal - equal % self.row_bytes);
            }
            previous.1
        };
        let matched: Vec<usize> = self.candidates.iter().map(matched_by).collect();
        let most = matched.iter().copied().max().unwrap_or(0);
        let mut matched = matched.into_iter();
        self.candidates.retain(|_| matched.next() == Some(most));
        self.len += most;
        most
    }

    /// Skips to byte `len`, for a new choice that is known to equal `ids` up to there. Does nothing if no candidate
    /// holds that same memory.
    pub fn skip_to(&mut self, len: usize, ids: &ViewChain) {
        let address = ids.prefix_address(len);
        let holds_it = |choice: &Arc<EarlierChoice>| len <= choice.len && choice.ids.prefix_address(len) == address;
        if len > self.len && self.candidates.iter().any(holds_it) {
            self.candidates.retain(holds_it);
            self.len = len;
        }
    }
}

/// How many of the first bytes of `new` equal those of `old`, which must not be longer.
fn equal_bytes<'a>(old: impl Iterator<Item = &'a [u8]>, new: &[u8]) -> usize {
    let mut equal = 0;
    for slice in old {
        match first_difference(slice, &new[equal..][..slice.len()]) {
            Some(offset) => return equal + offset,
            None => equal += slice.len(),
        }
    }
    equal
}

/// The first offset at which two slices of one length differ.
pub fn first_difference(a: &[u8], b: &[u8]) -> Option<usize> {
    // `==` on slices is a `memcmp`, which is many times faster than a loop that also tells where.
    const BLOCK: usize = 4096;
    let start = BLOCK * a.chunks(BLOCK).zip(b.chunks(BLOCK)).position(|(a, b)| a != b)?;
    a[start..].iter().zip(&b[start..]).position(|(a, b)| a != b).map(|offset| start + offset)
}
