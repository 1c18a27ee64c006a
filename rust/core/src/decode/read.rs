//! Reads a source's ids one cache-sized block at a time: decode, convert, check the range, store.

use std::ops::Range;

use crate::arch::{ALIGNMENT, Kernel, STEP_IDS, convert, extremes};
use crate::model::fallible::filled_vec;
use crate::model::ids::{Id, MISSING, valid_ids, with_id_type};
use crate::runtime::threads::{TASK_BYTES, Workers, ranges};
use crate::wire::NestedLists;
use crate::wire::base64::BLOCK_BYTES;
use crate::wire::chain::ViewChain;
use crate::wire::source::Encoding;
use crate::{Error, Layout, Result, RowFormat, Source, error};

#[derive(Clone, Copy)]
pub struct BlockReader<'a> {
    pub source: &'a Source,
    /// Gives the highest valid id, and the layer numbers for error messages.
    layout: Option<&'a Layout>,
    /// The position of the source's row 0.
    pub origin: usize,
    /// Whether the output is too large to stay in cache.
    pub bypass_cache: bool,
}

/// Aligned to a cache line, so that no vector access straddles two.
#[repr(align(64))]
struct Scratch([u8; BLOCK_BYTES]);

/// The first id at which a fused kernel can begin. `first_line` is the first id that begins a cache line of the
/// output, and `offset_of` gives an id's place among the bytes that the base64 holds.
///
/// A kernel must begin both at a cache line of the output and at a base64 group, which holds three bytes.
/// Take vLLM's uint8 ids after their 128-byte header, read to int16, so that a line holds 32 ids. The lines
/// begin at ids 0, 32 and 64, which are bytes 128, 160 and 192 of the base64. Only 192 divides by three, so
/// the kernel begins at id 64, which is character 192 / 3 * 4 = 256.
pub fn kernel_start(first_line: usize, stored: crate::IdType, offset_of: impl Fn(usize) -> usize) -> usize {
    let mut lines = (first_line..).step_by(ALIGNMENT / stored.width()).take(3);
    lines.find(|&id| offset_of(id).is_multiple_of(3)).expect("a line's size is a power of two, so one in three fits")
}

impl<'a> BlockReader<'a> {
    pub fn new(source: &'a Source, layout: Option<&'a Layout>) -> Result<Self> {
        layout.map_or(Ok(()), |layout| layout.check_shape(&source.field, source.shape))?;
        Ok(Self { source, layout, origin: source.origin(), bypass_cache: false })
    }

    /// Fills `out` with the ids from index `first` on, each checked against the layout and `D`.
    pub fn read<D: Id>(&self, first: usize, out: &mut [D]) -> Result<()> {
        if let Some(ids) = self.checked_ids(D::TYPE, first + out.len()) {
            ids.copy_to(first * size_of::<D>(), bytemuck::cast_slice_mut(out));
            return Ok(());
        }
        let Some(done) = self.read_fused(first, out) else { return self.read_blocks(first, out) };
        self.read_blocks(first, &mut out[..done.start])?;
        self.read_blocks(first + done.end, &mut out[done.end..])
    }

    /// The source's ids as whole rows of `dtype`, if at least `count` of them have been decoded and checked already.
    pub fn checked_ids(&self, dtype: crate::IdType, count: usize) -> Option<&'a ViewChain> {
        let decoded = self.source.decoded()?;
        let is_checked = i128::from(decoded.highest) <= self.highest_id() && count <= decoded.count;
        let is_in_rows = decoded.ids.is_cut_between_rows(self.source.shape.row_ids() * dtype.width());
        (is_checked && decoded.stored == dtype && is_in_rows).then_some(&decoded.ids)
    }

    /// Fills as much of `out` as a fused kernel can, and returns the range that it filled.
    fn read_fused<D: Id>(&self, first: usize, out: &mut [D]) -> Option<Range<usize>> {
        let Encoding::Base64 { prefix, header } = self.source.encoding else { return None };
        let (kernel, text) = (Kernel::detect(self.source.id_type, D::TYPE)?, self.source.memory.stable()?);
        let offset_of = |index: usize| header + (first + index) * self.source.id_type.width();
        let first_line = out.as_ptr().addr().wrapping_neg() % ALIGNMENT / size_of::<D>();
        let start = kernel_start(first_line, D::TYPE, offset_of);
        let end = start + out.len().checked_sub(start + STEP_IDS)? / STEP_IDS * STEP_IDS + STEP_IDS;
        let text = &text[prefix..][offset_of(start) / 3 * 4..offset_of(end) / 3 * 4];
        let out = bytemuck::cast_slice_mut(&mut out[start..end]);
        kernel.decode(text, out, self.highest_id() as i16, self.bypass_cache).then_some(start..end)
    }

    /// How many of `rows`, which were just read from `first_row` on, come before the first that is not routed.
    pub fn count_routed<D: Id>(&self, first_row: usize, rows: &[D]) -> usize {
        let (stored, rows) = (RowFormat::new(self.source.shape, D::TYPE), bytemuck::cast_slice(rows));
        let Some((text, first_cell)) = self.text_of_last_cells() else { return stored.count_routed(rows) };
        // Rows that bypassed the cache would have to come back from memory, while their text is still in cache. A
        // cell of 8 bytes holds two whole base64 groups, which are all 'A' if it is zeros, and all '/' if it is -1.
        let stride = RowFormat::new(self.source.shape, self.source.id_type).row_bytes();
        let cells = (first_cell + first_row * stride..).step_by(stride);
        let is_routed = |&(row, cell): &(&[u8], usize)| {
            let groups = &text[cell.div_ceil(3) * 4..][..8];
            (groups != b"AAAAAAAA" && groups != b"////////") || stored.is_routed(row)
        };
        rows.chunks_exact(stored.row_bytes()).zip(cells).take_while(is_routed).count()
    }

    /// The base64, and the offset of row 0's last cell in its decoded bytes, if [`Self::count_routed`] can use them.
    fn text_of_last_cells(&self) -> Option<(&[u8], usize)> {
        let Encoding::Base64 { prefix, header } = self.source.encoding else { return None };
        let (shape, wire) = (self.source.shape, RowFormat::new(self.source.shape, self.source.id_type));
        // In a layer without a router, `clear_dense_markers` can make zeros of text that is neither.
        let is_moe = self.layout.is_none_or(|layout| layout.is_moe(layout.layer_of(shape, shape.layers() - 1)));
        let text = self.source.memory.stable().filter(|_| self.bypass_cache && is_moe && wire.cell_bytes() >= 8)?;
        Some((&text[prefix..], header + wire.row_bytes() - wire.cell_bytes()))
    }

    fn read_blocks<D: Id>(&self, first: usize, out: &mut [D]) -> Result<()> {
        if out.is_empty() {
            Ok(())
        } else if self.source.id_type == D::TYPE {
            self.read_in_place(first, out)
        } else {
            with_id_type!(self.source.id_type, S => self.read_converted::<S, D>(first, out))
        }
    }

    fn read_in_place<D: Id>(&self, mut first: usize, out: &mut [D]) -> Result<()> {
        for block in out.chunks_mut(BLOCK_BYTES / size_of::<D>()) {
            self.source.read_bytes(first * size_of::<D>(), bytemuck::cast_slice_mut(block))?;
            self.check_range::<D, D>(first, block, extremes(block))?;
            first += block.len();
        }
        Ok(())
    }

    fn read_converted<S: Id, D: Id>(&self, mut first: usize, out: &mut [D]) -> Result<()> {
        let mut scratch = Scratch([0; BLOCK_BYTES]);
        for block in out.chunks_mut(BLOCK_BYTES / size_of::<S>()) {
            let bytes = &mut scratch.0[..block.len() * size_of::<S>()];
            self.source.read_bytes(first * size_of::<S>(), bytes)?;
            if S::TYPE == crate::IdType::U16 {
                self.clear_dense_markers(first, bytemuck::cast_slice_mut(bytes));
            }
            let ids: &[S] = bytemuck::cast_slice(bytes);
            self.check_range::<S, D>(first, ids, convert(ids, block))?;
            first += block.len();
        }
        Ok(())
    }

    /// Turns LMDeploy's mark for a layer without a router into the zeros that other servers send.
    fn clear_dense_markers(&self, first: usize, ids: &mut [u16]) {
        let shape = self.source.shape;
        let Some(layout) = self.layout.filter(|layout| shape.layers() > layout.moe_layers().len()) else { return };
        if extremes(ids).1 != NestedLists::NO_ROUTER {
            return;
        }
        for (index, id) in (first..).zip(ids) {
            if *id == NestedLists::NO_ROUTER
                && !layout.is_moe(layout.layer_of(shape, index % shape.row_ids() / shape.top_k()))
            {
                *id = 0;
            }
        }
    }

    fn check_range<S: Id, D: Id>(&self, first: usize, ids: &[S], (low, high): (S, S)) -> Result<()> {
        let valid = valid_ids::<D>(self.highest_id());
        if valid.contains(&low.into()) && valid.contains(&high.into()) {
            return Ok(());
        }
        match ids.iter().map(|&id| id.into()).enumerate().find(|(_, id)| !valid.contains(id)) {
            Some((index, id)) => Err(self.out_of_range(first + index, id, D::TYPE.name())),
            None => Ok(()),
        }
    }

    pub fn highest_id(&self) -> i128 {
        self.layout.map_or(i16::MAX, Layout::highest_id).into()
    }

    #[cold]
    fn out_of_range(&self, index: usize, id: i128, dtype: &str) -> Error {
        let highest = self.highest_id();
        let fault = if (MISSING.into()..=highest).contains(&id) {
            format!("does not fit {dtype}")
        } else {
            format!("is out of range: expected 0 to {highest}, or -1 for a missing row")
        };
        let (field, position) = (&self.source.field, self.position_of(index));
        let place = self.place_of(index);
        let remedy = (id == NestedLists::NO_ROUTER.into()).then_some("dense_layers");
        error!(
            Invalid { field: field, got: id, position: position, remedy: remedy },
            "{field}: expert id {id} at {place} {fault}"
        )
    }

    /// Where the id with this index is, in the caller's terms.
    pub fn place_of(&self, index: usize) -> String {
        let shape = self.source.shape;
        let column = index % shape.row_ids() / shape.top_k();
        let layer = self.layout.map_or(column, |layout| layout.layer_of(shape, column));
        format!("position {}, layer {layer}", self.position_of(index))
    }

    /// The position of the token that the id with this index belongs to.
    pub fn position_of(&self, index: usize) -> usize {
        self.origin + index / self.source.shape.row_ids()
    }

    /// Calls `visit` with the index of a row and a cache-sized run of whole rows that begins there.
    pub fn visit_blocks(&self, rows: Range<usize>, mut visit: impl FnMut(usize, &[i16]) -> Result<()>) -> Result<()> {
        let row_ids = self.source.shape.row_ids();
        let block_rows = (BLOCK_BYTES / size_of::<i16>() / row_ids).max(1);
        let mut scratch = filled_vec(0, block_rows.min(rows.len()) * row_ids)?;
        for block in ranges(rows, block_rows) {
            let ids = &mut scratch[..block.len() * row_ids];
            self.read(block.start * row_ids, ids)?;
            visit(block.start, ids)?;
        }
        Ok(())
    }

    /// Shares the first `rows` rows among threads, and returns the tasks' results in order.
    pub fn map_tasks<T: Send>(&self, rows: usize, task: impl Fn(Range<usize>) -> Result<T> + Sync) -> Result<Vec<T>> {
        let row_bytes = self.source.shape.row_ids() * size_of::<i16>();
        let tasks = ranges(0..rows, (TASK_BYTES / row_bytes).max(1));
        let mut results: Vec<_> = tasks.clone().map(|_| None).collect();
        // Analysing an id takes several times as long as copying it, so threads pay off sooner.
        Workers::new(None, 4 * rows * row_bytes)
            .run(tasks.zip(&mut results), |(rows, slot)| task(rows).map(|value| *slot = Some(value)))?;
        Ok(results.into_iter().flatten().collect())
    }
}
