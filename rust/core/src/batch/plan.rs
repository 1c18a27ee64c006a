//! Combines a geometry with the samples' routing. Every count is checked before anything is written.

use std::ops::Range;
use std::sync::Arc;

use super::{Geometry, Run};
use crate::model::columns::Columns;
use crate::model::fallible::try_push;
use crate::model::ids::Id;
use crate::model::layout::LayerKind;
use crate::{Filler, IdType, Layout, Memory, Result, Shape, Source, Storage, fail};

pub struct Sample {
    /// The routing, as consecutive parts of which only the last has filler. Empty if there is none.
    pub parts: Vec<Source>,
    /// Every row before this position is known to have a routed last cell: see [`RoutedRows`](crate::RoutedRows).
    pub routed_until: usize,
    /// The whole sequence, as int32.
    pub token_ids: Option<Arc<dyn Memory>>,
}

/// The order of the output's axes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    /// `[rows, layers, top_k]`
    ByToken,
    /// `[layers, rows, top_k]`
    ByLayer,
}

pub struct BatchOptions {
    pub layout: Layout,
    /// The model's layers to keep, in order. By default, every column of the samples.
    pub layers: Option<Vec<usize>>,
    pub order: Order,
    pub filler: Filler,
    /// Whether a sample's routing may be absent, start late, end early or have missing rows.
    pub fill_missing: bool,
    pub dtype: IdType,
}

pub struct BatchPlan {
    pub(super) geometry: Arc<Geometry>,
    pub(super) samples: Vec<Sample>,
    pub(super) options: BatchOptions,
    /// The layers and top_k that every source has.
    pub(super) shape: Shape,
    pub(super) columns: Columns,
    /// The column of the sources for each layer of the output.
    pub(super) kept: Vec<usize>,
    /// The layout without its limit on ids, for reading whole rows. Layers that are not kept are not checked.
    pub(super) lenient: Layout,
}

/// Consecutive `rows` of a source, and the row of the output that the first one goes to.
pub(super) struct Transfer<'a> {
    pub sample: &'a Sample,
    pub source: &'a Source,
    pub rows: Range<usize>,
    pub destination: usize,
}

impl BatchPlan {
    pub const DTYPES: &[IdType] = &[IdType::U8, IdType::I16, IdType::I32, IdType::I64];

    pub fn new(geometry: Arc<Geometry>, samples: Vec<Sample>, options: BatchOptions) -> Result<Self> {
        let (layout, lengths) = (&options.layout, geometry.lengths());
        let (expected, got) = (samples.len(), lengths.len());
        if expected != got {
            fail!(
                Alignment { field: "lengths", expected: expected, got: got },
                "lengths: expected one for each of the {expected} samples, got {got}"
            );
        }
        let first = samples.iter().find_map(|sample| sample.parts.first());
        for (index, (sample, &tokens)) in samples.iter().zip(lengths).enumerate() {
            for part in &sample.parts {
                first.map_or(Ok(()), |first| first.check_same_columns(part))?;
                layout.check_shape(&part.field, part.shape)?;
                part.check_not_wrapped(layout, 0..part.real_rows())?;
            }
            sample.check_counts(index, tokens, options.fill_missing)?;
        }
        let shape = first.map_or_else(|| layout.empty_shape(), |source| Ok(source.shape))?;
        let (mut columns, kept) = (Columns::new("samples", shape, Some(layout))?, kept_columns(shape, &options)?);
        if options.order == Order::ByLayer {
            // Every layer of a shard goes to a router, so a hash layer that was asked for is checked like the others.
            kept.iter().for_each(|&column| columns.is_moe[column] = true);
        }
        // Fails if the size of the output would overflow.
        Shape::new(0, 1, shape.top_k())?.with_rows(geometry.rows().saturating_mul(kept.len()))?;
        Ok(Self { lenient: layout.with_any_expert(), geometry, samples, options, shape, columns, kept })
    }

    pub fn layers(&self) -> usize {
        self.kept.len()
    }

    pub fn dtype(&self) -> IdType {
        self.options.dtype
    }

    /// The bytes of the output.
    pub fn size(&self) -> usize {
        self.geometry.rows() * self.row_ids() * self.options.dtype.width()
    }

    pub fn allocate(&self) -> Result<Storage> {
        self.geometry.allocate(self.row_ids() * self.options.dtype.width())
    }

    /// Refuses an output at these addresses if a sample lies there, because writing would change it.
    pub fn check_apart_from(&self, out: Range<usize>) -> Result<()> {
        for (index, Sample { parts, token_ids, .. }) in self.samples.iter().enumerate() {
            for memory in parts.iter().map(|part| &part.memory).chain(token_ids) {
                let Some(start) = memory.address().map(<*const u8>::addr) else { continue };
                if start.max(out.start) < (start + memory.size()).min(out.end) {
                    fail!(Usage { field: "out" }, "out must not share memory with a sample, but holds sample {index}");
                }
            }
        }
        Ok(())
    }

    /// Writes every id to `out`. Returns `[2, rows]` flags: which rows are real, and which are missing.
    pub fn write(&self, out: &mut [u8]) -> Result<Storage> {
        let mut flags = self.geometry.allocate(2)?;
        flags.bytes_mut().fill(0);
        let (mask, missing) = flags.bytes_mut().split_at_mut(self.geometry.rows());
        match self.options.dtype {
            IdType::U8 => self.write_as::<u8>(out, mask),
            IdType::I16 => self.write_as::<i16>(out, mask),
            IdType::I32 => self.write_as::<i32>(out, mask),
            IdType::I64 => self.write_as::<i64>(out, mask),
            other => {
                fail!(Usage { field: "dtype" }, "dtype must be uint8, int16, int32 or int64, got {}", other.name())
            }
        }?;
        self.mark_missing(mask, missing);
        // A shard's flags only cover this rank's rows, so the others have to be searched in any case.
        let has_missing = memchr::memchr(1, missing).is_some();
        if !self.options.fill_missing && (self.options.order == Order::ByLayer || has_missing) {
            self.refuse_missing_rows(has_missing)?;
        }
        Ok(flags)
    }

    fn write_as<D: Id>(&self, bytes: &mut [u8], mask: &mut [u8]) -> Result<()> {
        let ids: &mut [D] = match (bytes.len(), bytemuck::try_cast_slice_mut(bytes)) {
            (size, Ok(ids)) if size == self.size() => ids,
            // Empty memory need not be aligned.
            (0, _) if self.size() == 0 => &mut [],
            _ => fail!(Usage { field: "out" }, "out must be {} bytes, aligned for {}", self.size(), D::TYPE.name()),
        };
        match self.options.order {
            Order::ByToken => self.copy_by_token(ids, mask)?,
            Order::ByLayer => self.copy_by_layer(ids, mask)?,
        }
        self.fill_other_rows(ids, mask)
    }

    /// How many ids the output has for each token.
    pub(super) fn row_ids(&self) -> usize {
        self.kept.len() * self.shape.top_k()
    }

    /// The copies that fill `rows` of the output, in order. Padding and rows that no source holds are left out.
    pub(super) fn transfers(&self, rows: Range<usize>) -> impl Iterator<Item = Transfer<'_>> {
        self.geometry.runs_within(rows).filter(|run| !run.is_padding).flat_map(|run: Run| {
            let sample = &self.samples[run.sample];
            let (parts, run_end) = (sample.parts_from(run.position), run.position + run.rows);
            parts.iter().take_while(move |part| part.origin() < run_end).filter_map(move |source| {
                let origin = source.origin();
                let (first, end) = (run.position.max(origin), run_end.min(real_end(source)));
                let destination = run.destination + first - run.position;
                (first < end).then(|| Transfer { sample, source, rows: first - origin..end - origin, destination })
            })
        })
    }
}

/// The position after the last row that is not filler.
fn real_end(part: &Source) -> usize {
    part.origin() + part.real_rows()
}

impl Sample {
    /// The positions that the routing covers, filler aside.
    pub(super) fn real_positions(&self) -> Range<usize> {
        self.parts.first().map_or(0, Source::origin)..self.parts.last().map_or(0, real_end)
    }

    /// The part that holds a position, and the row in it.
    pub(super) fn row_at(&self, position: usize) -> Option<(&Source, usize)> {
        let part = self.parts_from(position).first()?;
        Some((part, position.checked_sub(part.origin())?))
    }

    /// The parts that have rows at `position` or after it.
    fn parts_from(&self, position: usize) -> &[Source] {
        &self.parts[self.parts.partition_point(|part| real_end(part) <= position)..]
    }

    fn check_counts(&self, index: usize, tokens: usize, fill_missing: bool) -> Result<()> {
        if let Some(held) = self.token_ids.as_ref().map(|ids| ids.size() / size_of::<i32>())
            && held != tokens
        {
            fail!(
                Alignment { field: &format!("sample {index}"), expected: held, got: tokens },
                "sample {index}: expected the length of its {held} token ids, got {tokens}"
            );
        }
        let Some((first, last)) = self.parts.first().zip(self.parts.last()) else {
            if fill_missing {
                return Ok(());
            }
            fail!(
                Missing { field: &format!("sample {index}"), remedy: "own_choice" },
                "sample {index}: expected routing, got None"
            );
        };
        let (field, start, padding) = (&first.field, first.origin(), last.padding);
        if !self.parts.windows(2).all(|pair| real_end(&pair[0]) == pair[1].origin()) {
            fail!(Alignment { field: field }, "{field}: the parts of its routing do not follow one another");
        }
        let rows = real_end(last) + padding - start;
        if start != 0 && !fill_missing {
            fail!(
                Alignment { field: field, expected: 0, got: start },
                "{field}: expected start 0, got {start}. Join turns with a Trajectory"
            );
        }
        if start != 0 && start + rows > tokens {
            fail!(
                Alignment { field: field, expected: tokens, got: start + rows },
                "{field}: expected its rows to end within its {tokens} tokens, got {rows} rows from position {start}"
            );
        }
        let is_complete = rows == tokens || (rows + 1 == tokens && padding == 0);
        if rows > tokens || !(is_complete || fill_missing) {
            fail!(
                Alignment { field: field, expected: tokens, got: rows },
                "{field}: expected {tokens} rows for {tokens} tokens, or one fewer without padding, \
                 got {rows} with padding {padding}"
            );
        }
        Ok(())
    }
}

fn kept_columns(shape: Shape, BatchOptions { layout, layers, order, .. }: &BatchOptions) -> Result<Vec<usize>> {
    let mut kept = Vec::new();
    let Some(layers) = layers else {
        kept.try_reserve_exact(shape.layers())?;
        kept.extend(0..shape.layers());
        return Ok(kept);
    };
    if layers.is_empty() && *order == Order::ByToken {
        fail!(Usage { field: "layers" }, "layers must name at least one layer");
    }
    for &layer in layers {
        if layout.kind(layer) == Some(LayerKind::Dense) {
            fail!(
                Alignment { field: "layers", got: layer },
                "layers: layer {layer} is dense, so it has no routing. Choose among layout.moe_layers"
            );
        }
        let Some(column) = layout.column_of(shape, layer) else {
            let (held, all) = (shape.layers(), layout.layers());
            fail!(
                Alignment { field: "layers", got: layer },
                "layers: the samples hold {held} of the model's {all} layers, and not layer {layer}"
            );
        };
        try_push(&mut kept, column)?;
    }
    Ok(kept)
}
