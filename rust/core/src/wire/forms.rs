//! One recogniser per wire form. Each checks sizes, and none decodes the ids.

use std::sync::Arc;

use super::{nemo, npy};
use crate::wire::base64::{Base64Text, encoded_len};
use crate::wire::source::Encoding;
use crate::{Form, IdType, Layout, Memory, Result, Shape, Source, error, fail};

const PLAIN_BASE64: Encoding = Encoding::Base64 { prefix: 0, header: 0 };
const PRIME_TYPES: &[IdType] = &[IdType::U8, IdType::U16, IdType::I16, IdType::I32];
/// Enough of a payload to hold any prefix that identifies it.
const HEAD: usize = 96;

/// Recognises a payload that is one string: vLLM's, NeMo-RL's or SGLang's.
pub fn text(field: &str, memory: Arc<dyn Memory>, layout: Option<&Layout>) -> Result<Source> {
    let head = &mut [0; HEAD][..memory.size().min(HEAD)];
    memory.copy_to(0, head);
    if head.starts_with(npy::BASE64_MAGIC) {
        npy::recognise(field, memory)
    } else if head.starts_with(npy::MAGIC) {
        npy::recognise_file(field, memory)
    } else if head.starts_with(nemo::FAMILY) {
        nemo::recognise(field, head, memory)
    } else if looks_like_a_key(head) {
        Err(error!(
            Format,
            "expected routing, got {} hex digits. They may be a handle to routing in a shared store, \
             as LMDeploy can send: fetch the array from the store and pass that",
            memory.size()
        ))
    } else {
        recognise_sglang(field, memory, layout)
    }
    .map_err(|error| error.in_field(field))
}

/// Whether the text looks like a key into a store: hex digits and dashes.
///
/// Base64 of int32 ids can be all hex digits too, but then the ids' zero bytes show as runs of "A".
fn looks_like_a_key(head: &[u8]) -> bool {
    const SHORTEST: usize = 8;
    head.len() >= SHORTEST
        && head.iter().all(|byte| byte.is_ascii_hexdigit() || *byte == b'-')
        && !head.windows(2).any(|pair| pair == b"AA")
}

/// SGLang's form is bare int32 ids, so the layout has to supply the shape.
fn recognise_sglang(field: &str, memory: Arc<dyn Memory>, layout: Option<&Layout>) -> Result<Source> {
    let bytes = Base64Text { memory: &*memory, start: 0 }.decoded_len()?;
    let Some(layout) = layout else {
        fail!(Format { remedy: "layout" }, "the text states no shape, as is the case with SGLang's form");
    };
    let columns = layout.empty_shape()?;
    let row_bytes = columns.row_ids() * IdType::I32.width();
    if !bytes.is_multiple_of(row_bytes) {
        fail!(
            Format { expected: row_bytes, got: bytes },
            "expected whole int32 rows of {} layers and top_k {} ({row_bytes} bytes each), got {bytes} bytes. \
             The layout is wrong or the text is cut off",
            layout.layers(),
            layout.top_k()
        );
    }
    let shape = columns.with_rows(bytes / row_bytes)?;
    Source::new(field, Form::Sglang, shape, IdType::I32, memory, PLAIN_BASE64)
}

/// What a payload object says about its `data`.
pub struct Envelope<'a> {
    pub shape: &'a [usize],
    pub dtype: Option<&'a str>,
    pub encoding: Option<&'a str>,
}

/// Recognises an object around base64 text: the split form or the prime form.
pub fn object(field: &str, memory: Arc<dyn Memory>, envelope: &Envelope<'_>) -> Result<Source> {
    recognise_object(field, memory, envelope).map_err(|error| error.in_field(field))
}

fn recognise_object(field: &str, memory: Arc<dyn Memory>, envelope: &Envelope<'_>) -> Result<Source> {
    let (form, id_types) = match envelope.encoding {
        None => (Form::Prime, PRIME_TYPES),
        Some("base64") => (Form::Split, &[IdType::I16][..]),
        Some(other) => {
            fail!(
                Format { expected: "base64" },
                "encoding must be 'base64', got {}",
                crate::model::error::quoted(other.as_bytes())
            )
        }
    };
    let id_type = envelope.dtype.map_or(Ok(id_types[0]), |name| IdType::parse(name.as_bytes(), id_types))?;
    let shape = Shape::from_dims(envelope.shape)?;
    let chars = memory.size();
    let may_be_base85 = form == Form::Prime && (envelope.dtype.is_none() || id_type == IdType::I32);
    if may_be_base85 && chars == 5 * shape.ids() && chars != encoded_len(shape.ids() * id_type.width()) {
        fail!(
            Format,
            "{chars} characters for shape {shape} is the retired Base85 form. Upgrade the server to one that sends base64"
        );
    }
    Source::new(field, form, shape, id_type, memory, PLAIN_BASE64)
}

/// Describes raw little-endian ids.
pub fn raw(field: &str, memory: Arc<dyn Memory>, dims: &[usize], dtype: &str) -> Result<Source> {
    let describe = || {
        let id_type = IdType::parse(dtype.as_bytes(), IdType::ALL)?;
        Source::raw(field, memory, Shape::from_dims(dims)?, id_type)
    };
    describe().map_err(|error| error.in_field(field))
}
