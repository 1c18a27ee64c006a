//! The shape and id type that a payload declares ahead of its ids, in a header or in the object around the text.
//!
//! This is only a hint, to size memory and to guess where the text ends. The recognisers in `forms.rs` check it
//! once the whole text is there.

use jiter::{Jiter, NumberInt};

use super::base64::encoded_len;
use super::{nemo, npy};
use crate::{IdType, Shape};

/// How many characters are searched for a header. A longer `.npy` header gives no hint.
pub const OPENING: usize = 1024;

#[derive(Clone, Copy)]
pub struct DeclaredShape {
    /// Characters before the base64.
    pub prefix: usize,
    /// Decoded bytes before the ids.
    pub header: usize,
    pub id_type: IdType,
    pub shape: Shape,
}

impl DeclaredShape {
    /// Whether the text begins like one of the forms that have a header.
    pub fn has_magic(text: &[u8]) -> bool {
        text.starts_with(npy::BASE64_MAGIC) || text.starts_with(nemo::FAMILY)
    }

    pub fn from_text(text: &[u8]) -> Option<Self> {
        let opening = &text[..text.len().min(OPENING) / 4 * 4];
        if opening.starts_with(npy::BASE64_MAGIC) {
            let (shape, id_type, header) = npy::read_header(&opening.to_vec()).ok()?;
            Some(Self { prefix: 0, header, id_type, shape })
        } else if opening.starts_with(nemo::FAMILY) {
            let (shape, id_type, prefix) = nemo::read_prefix(opening).ok()?;
            Some(Self { prefix, header: 0, id_type, shape })
        } else {
            None
        }
    }

    /// `json` runs from the opening brace of a payload object to its `data`. `None` unless both `shape` and
    /// `dtype` come before `data`, which depends on the server.
    pub fn from_object(json: &[u8]) -> Option<Self> {
        let (mut jiter, mut id_type, mut dims) = (Jiter::new(json), None, [0; 3]);
        let mut key = jiter.next_object_bytes().ok()??;
        while key != b"data" {
            match key {
                b"dtype" => id_type = IdType::parse(jiter.next_bytes().ok()?, IdType::ALL).ok(),
                b"shape" => {
                    let mut peek = jiter.next_array().ok()?;
                    for dim in &mut dims {
                        let NumberInt::Int(size) = jiter.known_int(peek?).ok()?;
                        (*dim, peek) = (size.try_into().ok()?, jiter.array_step().ok()?);
                    }
                }
                _ => jiter.next_skip().ok()?,
            }
            key = jiter.next_key_bytes().ok()??;
        }
        Some(Self { prefix: 0, header: 0, id_type: id_type?, shape: Shape::from_dims(&dims).ok()? })
    }

    /// How long the whole text is.
    pub fn chars(self) -> usize {
        self.prefix + encoded_len(self.header + self.shape.ids() * self.id_type.width())
    }
}
