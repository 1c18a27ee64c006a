//! NeMo-RL's `nrlre1:<dtype>:<T>x<L>x<K>:<base64>`, whose last row is filler.

use std::sync::Arc;

use crate::wire::source::Encoding;
use crate::{Form, IdType, Memory, Result, Shape, Source, fail};

pub const FAMILY: &[u8] = b"nrlre";
const TAG: &str = "nrlre1";
const ID_TYPES: &[IdType] = &[IdType::I8, IdType::I16, IdType::I32];

pub fn prefix(shape: Shape, id_type: IdType) -> String {
    let (rows, layers, top_k) = shape.dims();
    format!("{TAG}:{}:{rows}x{layers}x{top_k}:", id_type.name())
}

/// `head` is a copy of the start of `memory`.
pub fn recognise(field: &str, head: &[u8], memory: Arc<dyn Memory>) -> Result<Source> {
    let (shape, id_type, prefix) = read_prefix(head)?;
    Source::new(field, Form::Nemo, shape, id_type, memory, Encoding::Base64 { prefix, header: 0 })?
        .placed(None, shape.rows().min(1))
}

/// The shape and type that the prefix states, and how many characters it takes.
pub fn read_prefix(head: &[u8]) -> Result<(Shape, IdType, usize)> {
    let parts: Vec<_> = head.splitn(4, |&byte| byte == b':').collect();
    let (dtype, dims, text) = match parts[..] {
        [tag, dtype, dims, text] if tag == TAG.as_bytes() => (dtype, dims, text),
        _ => fail!(Format, "expected NeMo-RL's {TAG}:<dtype>:<T>x<L>x<K>:<base64>, got another prefix"),
    };
    let Some(dims) = dims.split(|&byte| byte == b'x').map(decimal).collect::<Option<Vec<_>>>() else {
        fail!(Format, "shape must be <T>x<L>x<K>, got {}", crate::model::error::quoted(dims));
    };
    Ok((Shape::from_dims(&dims)?, IdType::parse(dtype, ID_TYPES)?, head.len() - text.len()))
}

fn decimal(digits: &[u8]) -> Option<usize> {
    digits.iter().all(u8::is_ascii_digit).then(|| str::from_utf8(digits).ok()?.parse().ok())?
}
