//! Lays samples out as a training batch.

use std::ops::Range;

use crate::arch::{convert, extremes, widen_past_cache};
use crate::decode::read::BlockReader;
use crate::model::columns::Columns;
use crate::model::ids::{Id, MISSING};
use crate::runtime::threads::{Crew, TASK_BYTES, ranges};
use crate::{Filler, IdType, Layout, Result, Shape, Source, fail};

pub struct Sample<'a> {
    pub source: &'a Source,
    pub tokens: usize,
    /// The rows of the batch that belong to the sample, its share of the padding included.
    pub region: Range<usize>,
    /// The row of the batch that holds its first token.
    pub first_row: usize,
}

/// A batch whose counts are checked, ready to be written.
pub struct Packing<'a> {
    samples: Vec<Sample<'a>>,
    layout: &'a Layout,
    /// The columns to keep, if not all.
    kept: Option<Vec<usize>>,
    /// Of the batch, flattened to rows.
    pub shape: Shape,
}

impl<'a> Packing<'a> {
    /// The regions must follow one another from row 0. `layers` are the model's layer numbers.
    pub fn new(samples: Vec<Sample<'a>>, rows: usize, layout: &'a Layout, layers: Option<&[usize]>) -> Result<Self> {
        let mut end = 0;
        for sample in &samples {
            samples[0].source.check_same_columns(sample.source)?;
            layout.check_shape(&sample.source.field, sample.source.shape)?;
            check_sample(sample)?;
            let Sample { region, first_row, tokens, source } = sample;
            if region.start != end || *first_row < end || first_row + tokens > region.end || region.end > rows {
                fail!(Usage, "{}: its {tokens} tokens do not fit rows {region:?} of the batch", source.field);
            }
            end = region.end;
        }
        let columns = samples.first().map_or_else(|| layout.empty_shape(), |sample| Ok(sample.source.shape))?;
        let kept = layers.map(|layers| columns_of(layers, columns, layout)).transpose()?;
        let shape = Shape::new(0, kept.as_ref().map_or(columns.layers(), Vec::len), columns.top_k())?;
        Ok(Self { samples, layout, kept, shape: shape.with_rows(rows)? })
    }

    /// Writes every id of the batch, and 1 or 0 to `mask` for each row that is real or not.
    pub fn write(&self, filler: Filler, dtype: IdType, ids: &mut [u8], mask: &mut [u8]) -> Result<()> {
        match dtype {
            IdType::I16 => self.write_as::<i16>(filler, ids, mask),
            IdType::I32 => self.write_as::<i32>(filler, ids, mask),
            IdType::I64 => self.write_as::<i64>(filler, ids, mask),
            other => fail!(Usage, "dtype must be int16, int32 or int64, got {}", other.name()),
        }
    }

    fn write_as<D: Id>(&self, filler: Filler, bytes: &mut [u8], mask: &mut [u8]) -> Result<()> {
        let ids: &mut [D] = match bytemuck::try_cast_slice_mut(bytes) {
            Ok(ids) if ids.len() == self.shape.ids() && mask.len() == self.shape.rows() => ids,
            _ if self.shape.rows() == 0 => return Ok(()),
            _ => fail!(Usage, "out must be an aligned {} array of {} ids", D::TYPE.name(), self.shape.ids()),
        };
        mask.fill(0);
        self.copy_real_rows(ids, mask)?;
        self.fill_other_rows(filler, ids, mask);
        Ok(())
    }

    fn copy_real_rows<D: Id>(&self, mut ids: &mut [D], mut mask: &mut [u8]) -> Result<()> {
        let Some(first) = self.samples.first() else { return Ok(()) };
        let columns = Columns::new(&first.source.field, first.source.shape, Some(self.layout))?;
        let (row_ids, crew) = (self.shape.row_ids(), Crew::new(None, size_of_val(ids)));
        let task_rows = (4 * TASK_BYTES / (row_ids * size_of::<D>())).max(1);
        let mut take = |rows: usize| {
            let ids = ids.split_off_mut(..rows * row_ids).unwrap_or_default();
            (ids, mask.split_off_mut(..rows).unwrap_or_default())
        };
        let mut tasks = Vec::new();
        for Sample { source, region, first_row, .. } in &self.samples {
            let reader = BlockReader::new(source, Some(self.layout))?;
            take(first_row - region.start);
            tasks.extend(ranges(0..source.real_rows(), task_rows).map(|rows| (reader, take(rows.len()), rows)));
            take(region.end - first_row - source.real_rows());
        }
        crew.run(tasks, |(reader, (ids, mask), rows)| {
            reader.visit_blocks(rows.clone(), |first_row, block| {
                let (done, count) = (first_row - rows.start, block.len() / reader.source.shape.row_ids());
                mark_real_rows(&reader, &columns, first_row, block, &mut mask[done..][..count])?;
                let out = &mut ids[done * row_ids..][..count * row_ids];
                if self.kept.is_none() && self.shape.ids() * size_of::<D>() >= crate::runtime::storage::BEYOND_CACHE {
                    widen_past_cache(block, out, reader.source.address_of((first_row + count) * row_ids));
                    return Ok(());
                }
                self.store(block, reader.source.shape, out);
                Ok(())
            })
        })
    }

    fn store<D: Id>(&self, block: &[i16], shape: Shape, out: &mut [D]) {
        let Some(kept) = &self.kept else {
            convert(block, out);
            return;
        };
        let top_k = shape.top_k();
        for (row, out) in block.chunks_exact(shape.row_ids()).zip(out.chunks_exact_mut(self.shape.row_ids())) {
            for (column, out) in kept.iter().zip(out.chunks_exact_mut(top_k)) {
                out.iter_mut().zip(&row[column * top_k..]).for_each(|(slot, &id)| *slot = D::from_i16(id));
            }
        }
    }

    /// One pass in row order, so that balanced filler goes on from each sample to the next.
    fn fill_other_rows<D: Id>(&self, filler: Filler, ids: &mut [D], mask: &[u8]) {
        let row_ids = self.shape.row_ids();
        let unclaimed = self.samples.last().map_or(0, |last| last.region.end)..mask.len();
        let mut written = 0;
        for region in self.samples.iter().map(|sample| sample.region.clone()).chain([unclaimed]) {
            let mut nearest_real = region.clone().find(|&row| mask[row] != 0);
            for row in region {
                if mask[row] != 0 {
                    nearest_real = Some(row);
                    continue;
                }
                match nearest_real.filter(|_| filler == Filler::Repeat) {
                    Some(real) => ids.copy_within(real * row_ids..(real + 1) * row_ids, row * row_ids),
                    None => filler.write(&mut ids[row * row_ids..][..row_ids], written, None),
                }
                written += 1;
            }
        }
    }
}

fn check_sample(&Sample { source, tokens, .. }: &Sample<'_>) -> Result<()> {
    let (field, rows, padding) = (&source.field, source.shape.rows(), source.padding);
    if source.origin() != 0 {
        fail!(Alignment, "{field}: expected start 0, got {}. Join turns with a Trajectory", source.origin());
    }
    if rows != tokens && (rows + 1 != tokens || padding > 0) {
        fail!(
            Alignment,
            "{field}: expected {tokens} rows for {tokens} tokens, or one fewer without padding, \
             got {rows} with padding {padding}"
        );
    }
    Ok(())
}

fn columns_of(layers: &[usize], shape: Shape, layout: &Layout) -> Result<Vec<usize>> {
    if layers.is_empty() {
        fail!(Usage, "layers must name at least one layer");
    }
    let column = |&layer| {
        layout.column_of(shape, layer).ok_or_else(|| {
            let (held, all) = (shape.layers(), layout.layers());
            crate::error!(
                Alignment,
                "layers: the samples hold {held} of the model's {all} layers, and not layer {layer}"
            )
        })
    };
    layers.iter().map(column).collect()
}

fn mark_real_rows(
    reader: &BlockReader<'_>,
    columns: &Columns,
    first_row: usize,
    block: &[i16],
    mask: &mut [u8],
) -> Result<()> {
    if extremes(block).0 > MISSING {
        mask.fill(1);
        return Ok(());
    }
    let shape = reader.source.shape;
    for (index, (row, is_real)) in (first_row..).zip(block.chunks_exact(shape.row_ids()).zip(mask)) {
        match columns.cells(row).find(|(_, cell)| cell.contains(&MISSING)) {
            None => *is_real = 1,
            Some(_) if columns.is_missing(row) => {}
            Some((column, _)) => fail!(
                Invalid,
                "{}: the row is half missing at {}: expected -1 in all of its ids or in none",
                reader.source.field,
                reader.place_of(index * shape.row_ids() + column * shape.top_k())
            ),
        }
    }
    Ok(())
}
