//! vLLM's base64 of a `.npy` file. The header is a Python literal, which is parsed and never run.

use std::sync::Arc;

use crate::model::error::quoted;
use crate::wire::base64::Base64Text;
use crate::wire::memory::Suffix;
use crate::wire::source::Encoding;
use crate::{Form, IdType, Memory, Result, Shape, Source, error, fail};

pub const MAGIC: &[u8] = b"\x93NUMPY";
pub const BASE64_MAGIC: &[u8] = b"k05VTVBZ";
const MAX_HEADER: usize = u16::MAX as usize;

/// A version 1 header, padded to 64 bytes as numpy pads it.
pub fn header(shape: Shape, id_type: IdType) -> Vec<u8> {
    let literal = format!("{{'descr': '{}', 'fortran_order': False, 'shape': {:?}, }}", id_type.descr(), shape.dims());
    let preamble = MAGIC.len() + 4;
    let length = (preamble + literal.len() + 1).next_multiple_of(64) - preamble;
    let literal = format!("{literal:<0$}\n", length - 1);
    [MAGIC, &[1, 0], &(length as u16).to_le_bytes(), literal.as_bytes()].concat()
}

pub fn recognise(field: &str, memory: Arc<dyn Memory>) -> Result<Source> {
    let (shape, id_type, header) = read_header(&*memory)?;
    Source::new(field, Form::Vllm, shape, id_type, memory, Encoding::Base64 { prefix: 0, header })
}

/// Recognises the file itself, as a binary protocol carries it.
pub fn recognise_file(field: &str, file: Arc<dyn Memory>) -> Result<Source> {
    let (shape, id_type, start) = header_of(file.size(), |offset, out| {
        file.copy_to(offset, out);
        Ok(())
    })?;
    Source::new(field, Form::Vllm, shape, id_type, Arc::new(Suffix { whole: file, start }), Encoding::Raw)
}

/// The shape and type that the header in some base64 states, and how many bytes it takes.
pub fn read_header(memory: &dyn Memory) -> Result<(Shape, IdType, usize)> {
    let text = Base64Text { memory, start: 0 };
    header_of(text.decoded_len()?, |offset, out| text.read(offset, out))
}

fn header_of(bytes: usize, read_at: impl Fn(usize, &mut [u8]) -> Result<()>) -> Result<(Shape, IdType, usize)> {
    let read = |offset: usize, out: &mut [u8]| match offset + out.len() {
        end if end > bytes => {
            Err(error!(Format { expected: end, got: bytes }, "the .npy header is cut off after {bytes} bytes"))
        }
        _ => read_at(offset, out),
    };
    let mut preamble = [0; 12];
    read(0, &mut preamble)?;
    let (offset, length) = match preamble {
        [.., 1, 0, a, b, _, _] => (10, usize::from(u16::from_le_bytes([a, b]))),
        [.., 2 | 3, 0, a, b, c, d] => (12, u32::from_le_bytes([a, b, c, d]) as usize),
        [.., major, minor, _, _, _, _] => fail!(Format, ".npy version must be 1.0 to 3.0, got {major}.{minor}"),
    };
    if length > MAX_HEADER {
        fail!(
            Format { expected: MAX_HEADER, got: length },
            "a .npy header may take {MAX_HEADER} bytes, but this one claims {length}"
        );
    }
    let mut literal = vec![0; length];
    read(offset, &mut literal)?;
    let (shape, id_type) = parse_header(&literal)?;
    Ok((shape, id_type, offset + length))
}

fn parse_header(literal: &[u8]) -> Result<(Shape, IdType)> {
    let Some((descr, fortran_order, dims)) = HeaderParser(literal).header() else {
        fail!(Format, "the .npy header must be a dict of a plain descr, fortran_order and shape");
    };
    // The byte order of a one-byte type means nothing, and writers spell it in several ways.
    let matches = |id_type: &&IdType| match descr {
        [b'<' | b'>' | b'=' | b'|', kind @ ..] if id_type.width() == 1 => kind == &id_type.descr().as_bytes()[1..],
        _ => descr == id_type.descr().as_bytes(),
    };
    let Some(&id_type) = IdType::ALL.iter().find(matches) else {
        fail!(Format, "the .npy dtype must be a little-endian integer, got {}", quoted(descr));
    };
    if fortran_order {
        fail!(Format, "the .npy array must be in C order, got Fortran order");
    }
    Ok((Shape::from_dims(&dims)?, id_type))
}

/// The unread rest of a header. Each method returns `None` if its token does not come next.
struct HeaderParser<'a>(&'a [u8]);

impl<'a> HeaderParser<'a> {
    fn header(mut self) -> Option<(&'a [u8], bool, Vec<usize>)> {
        let (mut descr, mut fortran_order, mut dims) = (None, None, None);
        self.sequence("{", "}", |parser| {
            let key = parser.string()?;
            parser.token(":")?;
            let repeated = match key {
                b"descr" => descr.replace(parser.string()?).is_some(),
                b"fortran_order" => fortran_order.replace(parser.boolean()?).is_some(),
                b"shape" => dims.replace(parser.tuple()?).is_some(),
                _ => return None,
            };
            (!repeated).then_some(())
        })?;
        self.0.trim_ascii().is_empty().then_some((descr?, fortran_order?, dims?))
    }

    fn sequence(&mut self, open: &str, close: &str, mut item: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        self.token(open)?;
        while self.token(close).is_none() {
            item(self)?;
            if self.token(",").is_none() {
                return self.token(close);
            }
        }
        Some(())
    }

    fn tuple(&mut self) -> Option<Vec<usize>> {
        let mut dims = Vec::new();
        self.sequence("(", ")", |parser| parser.integer().map(|dim| dims.push(dim)))?;
        Some(dims)
    }

    fn token(&mut self, token: &str) -> Option<()> {
        self.0 = self.0.trim_ascii_start().strip_prefix(token.as_bytes())?;
        Some(())
    }

    fn boolean(&mut self) -> Option<bool> {
        self.token("True").map(|()| true).or_else(|| self.token("False").map(|()| false))
    }

    fn string(&mut self) -> Option<&'a [u8]> {
        let [quote @ (b'\'' | b'"'), rest @ ..] = self.0.trim_ascii_start() else { return None };
        let end = rest.iter().position(|byte| byte == quote)?;
        self.0 = &rest[end + 1..];
        Some(&rest[..end])
    }

    fn integer(&mut self) -> Option<usize> {
        let rest = self.0.trim_ascii_start();
        let (digits, rest) = rest.split_at(rest.iter().take_while(|byte| byte.is_ascii_digit()).count());
        self.0 = rest;
        str::from_utf8(digits).ok()?.parse().ok()
    }
}
