//! Everything that depends on the processor, and all of the core's `unsafe`. What it exports is safe to call.

mod cells;
mod engine;
mod loops;
mod pages;
#[cfg(not(target_arch = "x86_64"))]
mod portable;
mod spread;
mod tile;
#[cfg(target_arch = "x86_64")]
mod x86_64;

pub use cells::CellCheck;
pub use engine::{decode_base64, encode_base64};
pub use loops::{convert, extremes};
pub use pages::{advise_huge_pages, resize_in_place};
#[cfg(not(target_arch = "x86_64"))]
pub use portable::{Kernel, Top8, prefetch, widen_layers_past_cache, widen_past_cache};
pub use spread::{MIN_TILE_ROWS, Spread};
pub use tile::{Target, Tile};
#[cfg(target_arch = "x86_64")]
pub use x86_64::{Kernel, Top8, prefetch, widen_layers_past_cache, widen_past_cache};

/// Ids that one step of a [`Kernel`] writes, for any id type.
pub const STEP_IDS: usize = 192;
/// Characters that one step reads, for each byte of the wire's id type.
pub const STEP_CHARS: usize = STEP_IDS / 3 * 4;
/// A [`Kernel`]'s output must begin at a multiple of this many bytes.
pub const ALIGNMENT: usize = 64;
