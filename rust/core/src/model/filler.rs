//! Ids for rows that no forward pass produced.

use crate::model::error::quoted;
use crate::model::ids::{Id, MISSING};
use crate::{Layout, Result, fail};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filler {
    Zeros,
    /// A copy of a real row, or zeros where there is none to copy.
    Repeat,
    Missing,
    Balanced {
        top_k: usize,
        num_experts: usize,
    },
}

impl Filler {
    pub fn parse(name: &str, layout: Option<&Layout>) -> Result<Self> {
        Ok(match (name, layout) {
            ("zeros", _) => Self::Zeros,
            ("repeat", _) => Self::Repeat,
            ("missing", _) => Self::Missing,
            ("balanced", Some(layout)) => Self::Balanced { top_k: layout.top_k(), num_experts: layout.num_experts() },
            ("balanced", None) => {
                fail!(Usage { field: "pad", remedy: "layout" }, "balanced filler needs the number of experts")
            }
            _ => {
                fail!(Usage, "pad must be 'zeros', 'repeat', 'missing' or 'balanced', got {}", quoted(name.as_bytes()))
            }
        })
    }

    pub(crate) fn check_fits<D: Id>(self) -> Result<()> {
        let extreme = match self {
            Self::Zeros | Self::Repeat => 0,
            Self::Missing => MISSING.into(),
            Self::Balanced { num_experts, .. } => num_experts as i128 - 1,
        };
        if !(D::MIN.into()..=D::MAX.into()).contains(&extreme) {
            fail!(
                Invalid { got: extreme, remedy: "wider_dtype" },
                "filler id {extreme} does not fit {}",
                D::TYPE.name()
            );
        }
        Ok(())
    }

    /// Writes a filler row that comes after `earlier` other filler rows. `real` is the row that `Repeat` copies.
    pub(crate) fn write<D: Id>(self, row: &mut [D], earlier: usize, real: Option<&[D]>) {
        match (self, real) {
            (Self::Repeat, Some(real)) => row.copy_from_slice(real),
            (Self::Zeros | Self::Repeat, _) => row.fill(D::zeroed()),
            (Self::Missing, _) => row.fill(D::from_i16(MISSING)),
            (Self::Balanced { top_k, num_experts }, _) => {
                let first = earlier % num_experts * top_k;
                for (slot, id) in row.iter_mut().take(top_k).enumerate() {
                    *id = D::from_i16(balanced_id(first + slot, num_experts));
                }
                let mut written = top_k;
                while written < row.len() {
                    let count = written.min(row.len() - written);
                    row.copy_within(..count, written);
                    written += count;
                }
            }
        }
    }
}

/// A cycle through all experts. Its low bits, reversed, pick the block of experts, so any 2^n
/// consecutive ids fall on 2^n different ranks.
fn balanced_id(index: usize, num_experts: usize) -> i16 {
    let bits = num_experts.trailing_zeros();
    let block = index.reverse_bits().checked_shr(usize::BITS - bits).unwrap_or(0);
    let block_size = num_experts >> bits;
    (block * block_size + (index >> bits) % block_size) as i16
}
