//! Writes routing as the base64 text of a wire form.

use crate::analysis::stats;
use crate::arch::encode_base64;
use crate::decode::read::BlockReader;
use crate::model::ids::{Id, with_id_type};
use crate::runtime::threads::Workers;
use crate::wire::base64::{BLOCK_BYTES, BLOCK_CHARS, encoded_len};
use crate::wire::{nemo, npy};
use crate::{Form, IdType, Layout, Result, Shape, Source, Storage, fail};

const TASK_BLOCKS: usize = 16;

pub struct Encoded {
    pub text: Storage,
    pub shape: Shape,
    pub id_type: IdType,
}

pub fn parse_form(name: &str) -> Result<Form> {
    Ok(match name {
        "int16" => Form::Split,
        "vllm" => Form::Vllm,
        "prime" => Form::Prime,
        "sglang" => Form::Sglang,
        "nemo" => Form::Nemo,
        _ => fail!(
            Usage,
            "form must be 'int16', 'vllm', 'prime', 'sglang' or 'nemo', got {}",
            crate::model::error::quoted(name.as_bytes())
        ),
    })
}

pub fn encode(source: &Source, form: Form, layout: Option<&Layout>) -> Result<Encoded> {
    let reader = BlockReader::new(source, layout)?;
    let Source { field, padding, .. } = source;
    let shape = match (form, layout) {
        (Form::Nemo, _) if *padding != 1 => {
            fail!(
                Alignment { field: field, expected: 1, got: *padding },
                "{field}: the nemo form ends in one filler row, so padding must be 1, got {padding}"
            )
        }
        (Form::Nemo, _) => source.shape,
        (Form::Sglang, Some(layout)) if layout.layers() != source.shape.layers() => fail!(
            Alignment { field: field, expected: layout.layers(), got: source.shape.layers() },
            "{field}: the sglang form states no shape, so it needs all {} layers, got {}",
            layout.layers(),
            source.shape.layers()
        ),
        _ => source.shape.with_rows(source.real_rows())?,
    };
    let id_type = narrowest_type(source, shape.rows(), form, layout)?;
    let prefix = if form == Form::Nemo { nemo::prefix(shape, id_type) } else { String::new() };
    let header = if form == Form::Vllm { npy::header(shape, id_type) } else { Vec::new() };

    let bytes = header.len() + shape.ids() * id_type.width();
    let mut text = Storage::new(prefix.len() + encoded_len(bytes))?;
    let (head, base64) = text.bytes_mut().split_at_mut(prefix.len());
    head.copy_from_slice(prefix.as_bytes());
    with_id_type!(id_type, D => write_base64::<D>(&reader, &header, bytes, base64))?;
    Ok(Encoded { text, shape, id_type })
}

/// With a layout the width follows the number of experts, so that it is the same for every reply.
fn narrowest_type(source: &Source, rows: usize, form: Form, layout: Option<&Layout>) -> Result<IdType> {
    let fixed = match form {
        Form::Sglang => Some(IdType::I32),
        Form::Vllm | Form::Prime | Form::Nemo => None,
        Form::Split | Form::Lists | Form::Array => Some(IdType::I16),
    };
    if let Some(id_type) = fixed {
        return Ok(id_type);
    }
    let (lowest, highest) = stats::id_range(source, rows, layout)?;
    let highest = layout.map_or(highest as usize, |layout| layout.num_experts() - 1);
    Ok(match form {
        Form::Nemo if highest <= i8::MAX as usize => IdType::I8,
        Form::Nemo => IdType::I16,
        Form::Prime if lowest < 0 => IdType::I16,
        _ if highest <= u8::MAX as usize => IdType::U8,
        _ => IdType::U16,
    })
}

/// Encodes the first `bytes` bytes of `header` followed by the ids. The header must be a whole
/// number of ids long, and shorter than a block.
fn write_base64<D: Id>(reader: &BlockReader<'_>, header: &[u8], bytes: usize, text: &mut [u8]) -> Result<()> {
    let tasks = text.chunks_mut(TASK_BLOCKS * BLOCK_CHARS).enumerate();
    Workers::new(None, bytes).run(tasks, |(task, text)| {
        let mut scratch = [0u64; BLOCK_BYTES / 8];
        for (index, text) in text.chunks_mut(BLOCK_CHARS).enumerate() {
            let offset = (task * TASK_BLOCKS + index) * BLOCK_BYTES;
            let block = &mut bytemuck::cast_slice_mut(&mut scratch)[..BLOCK_BYTES.min(bytes - offset)];
            let (head, ids) = block.split_at_mut(header.len().saturating_sub(offset));
            head.copy_from_slice(&header[..head.len()]);
            let first = offset.saturating_sub(header.len()) / size_of::<D>();
            reader.read::<D>(first, bytemuck::cast_slice_mut(ids))?;
            encode_base64(block, text);
        }
        Ok(())
    })
}
