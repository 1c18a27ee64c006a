//! A description of routing in any wire form: where its bytes are, and their shape and type.

use std::ops::Range;
use std::sync::Arc;

use crate::wire::base64::Base64Text;
use crate::wire::decoded::DecodedIds;
use crate::{IdType, Layout, Memory, Result, Shape, fail};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Split,
    Lists,
    Vllm,
    Prime,
    Sglang,
    Nemo,
    /// Raw ids from this process.
    Array,
}

impl Form {
    pub fn name(self) -> &'static str {
        match self {
            Self::Split => "split",
            Self::Lists => "lists",
            Self::Vllm => "vllm",
            Self::Prime => "prime",
            Self::Sglang => "sglang",
            Self::Nemo => "nemo",
            Self::Array => "array",
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Encoding {
    Raw,
    /// The text begins after `prefix` characters, and the ids after `header` decoded bytes.
    Base64 {
        prefix: usize,
        header: usize,
    },
}

impl Encoding {
    /// The characters before the base64, and the decoded bytes before the ids.
    pub fn offsets(self) -> (usize, usize) {
        match self {
            Self::Raw => (0, 0),
            Self::Base64 { prefix, header } => (prefix, header),
        }
    }
}

/// Routing that has not been decoded yet. Its size is known to match its shape.
#[derive(Clone)]
pub struct Source {
    /// The name of the field, for error messages.
    pub field: String,
    pub form: Form,
    pub shape: Shape,
    pub id_type: IdType,
    /// The position of row 0, if the payload states one.
    pub start: Option<usize>,
    /// Trailing rows that are filler.
    pub padding: usize,
    pub(crate) memory: Arc<dyn Memory>,
    pub(crate) encoding: Encoding,
}

impl Source {
    pub(crate) fn new(
        field: &str,
        form: Form,
        shape: Shape,
        id_type: IdType,
        memory: Arc<dyn Memory>,
        encoding: Encoding,
    ) -> Result<Self> {
        let bytes = match encoding {
            Encoding::Raw => memory.size(),
            Encoding::Base64 { prefix, header } => {
                Base64Text { memory: &*memory, start: prefix }.decoded_len()?.saturating_sub(header)
            }
        };
        let expected = shape.ids() * id_type.width();
        if bytes != expected {
            fail!(
                Format { expected: expected, got: bytes },
                "shape {shape} of {} takes {expected} bytes, got {bytes}",
                id_type.name()
            );
        }
        let field = field.to_owned();
        Ok(Self { field, form, shape, id_type, start: None, padding: 0, memory, encoding })
    }

    /// Describes raw little-endian ids.
    pub fn raw(field: &str, memory: Arc<dyn Memory>, shape: Shape, id_type: IdType) -> Result<Self> {
        Self::new(field, Form::Array, shape, id_type, memory, Encoding::Raw)
    }

    /// Records what the payload says about its position and its filler.
    pub fn placed(self, start: Option<usize>, padding: usize) -> Result<Self> {
        let rows = self.shape.rows();
        if padding > rows {
            fail!(
                Format { field: &self.field, expected: rows, got: padding },
                "{}: padding must be at most the {rows} rows, got {padding}",
                self.field
            );
        }
        Ok(Self { start, padding, ..self })
    }

    pub fn real_rows(&self) -> usize {
        self.shape.rows() - self.padding
    }

    /// The position of row 0, going by the payload alone.
    pub fn origin(&self) -> usize {
        self.start.unwrap_or(0)
    }

    /// Its bytes as sent, which is a measure of the work of decoding it.
    pub fn size(&self) -> usize {
        self.memory.size()
    }

    pub fn check_same_columns(&self, other: &Self) -> Result<()> {
        let ((_, layers, top_k), shape) = (self.shape.dims(), other.shape);
        if (layers, top_k) != (shape.layers(), shape.top_k()) {
            fail!(
                Alignment { field: &other.field, expected: (layers, top_k), got: (shape.layers(), shape.top_k()) },
                "{}: expected {layers} layers and top_k {top_k} as in {}, got shape {shape}",
                other.field,
                self.field
            );
        }
        Ok(())
    }

    /// Refuses ids that were cast to a type too narrow for the layout's experts.
    pub(crate) fn check_not_wrapped(&self, layout: &Layout, rows: Range<usize>) -> Result<()> {
        if self.id_type != IdType::U8 {
            return Ok(());
        }
        let real = self.shape.with_rows((rows.start..rows.end.min(self.real_rows())).len())?;
        layout
            .check_bytes_not_wrapped(&self.field, real, |row, out| self.read_bytes((rows.start + row) * out.len(), out))
    }

    /// Fills `out` from byte `offset` of the ids.
    pub(crate) fn read_bytes(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        match self.encoding {
            Encoding::Raw => {
                self.memory.copy_to(offset, out);
                Ok(())
            }
            Encoding::Base64 { prefix, header } => Base64Text { memory: &*self.memory, start: prefix }
                .read(header + offset, out)
                .map_err(|error| error.in_field(&self.field)),
        }
    }

    /// The ids, if they have been decoded already: from the first one on, and as this source's id type.
    pub(crate) fn decoded(&self) -> Option<&DecodedIds> {
        let (prefix, header) = self.encoding.offsets();
        let decoded = self.memory.decoded_at(0)?;
        ((decoded.prefix, decoded.first_byte, decoded.wire) == (prefix, header, self.id_type)).then_some(decoded)
    }

    /// Records that these ids have been decoded, so that their characters need not be searched for a quote.
    pub(crate) fn mark_decoded(&self, ids: Range<usize>) {
        if let Encoding::Base64 { prefix, header } = self.encoding {
            let [start, end] = [ids.start, ids.end].map(|index| header + index * self.id_type.width());
            self.memory.mark_as_base64(prefix + start.div_ceil(3) * 4..prefix + end / 3 * 4);
        }
    }

    /// The address of an id in raw memory, for prefetching. The index may be past the end.
    pub fn address_of(&self, index: usize) -> Option<*const u8> {
        let base = self.memory.address().filter(|_| matches!(self.encoding, Encoding::Raw))?;
        Some(base.wrapping_add(index * self.id_type.width()))
    }
}
