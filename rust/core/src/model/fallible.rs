//! For vectors whose size comes from the input: these report a failed allocation, where `Vec` would abort.

use crate::Result;

/// `vec![value; len]` that reports a failed allocation instead of aborting.
pub(crate) fn filled_vec<T: Clone>(value: T, len: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    items.try_reserve_exact(len)?;
    items.resize(len, value);
    Ok(items)
}

/// `Vec::push` that reports a failed allocation instead of aborting.
pub(crate) fn try_push<T>(items: &mut Vec<T>, item: T) -> Result<()> {
    items.try_reserve(1)?;
    items.push(item);
    Ok(())
}

/// `Vec::extend_from_slice` that reports a failed allocation instead of aborting.
pub(crate) fn try_extend<T: Copy>(items: &mut Vec<T>, more: &[T]) -> Result<()> {
    items.try_reserve(more.len())?;
    items.extend_from_slice(more);
    Ok(())
}
