//! A naive decoder, a bit at a time, that the real one must agree with. The fuzz targets share it.

use std::sync::Arc;

use routed_experts_core::wire::{self, Envelope};
use routed_experts_core::{DecodePlan, IdType, Memory, Options, assemble};

pub const ALPHABET: &[u8; 64] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
pub const WIRE_TYPES: [IdType; 4] = [IdType::U8, IdType::U16, IdType::I16, IdType::I32];

pub fn encode(bytes: &[u8]) -> Vec<u8> {
    let bit = |index: usize| bytes.get(index / 8).map_or(0, |byte| usize::from(byte >> (7 - index % 8) & 1));
    let sextet = |index: usize| (0..6).fold(0, |value, offset| value << 1 | bit(index * 6 + offset));
    let mut text: Vec<_> = (0..(bytes.len() * 8).div_ceil(6)).map(|index| ALPHABET[sextet(index)]).collect();
    text.resize(text.len().next_multiple_of(4), b'=');
    text
}

/// `None` unless `text` is exactly what [`encode`] writes for `count` ids that are all in range.
pub fn naive_ids(text: &[u8], id_type: IdType, count: usize) -> Option<Vec<i16>> {
    let sextets: Vec<_> = text.iter().map_while(|char| ALPHABET.iter().position(|known| known == char)).collect();
    let bit = |index: usize| (sextets[index / 6] >> (5 - index % 6) & 1) as u8;
    let byte = |index: usize| (0..8).fold(0, |value, offset| value << 1 | bit(index * 8 + offset));
    let bytes: Vec<u8> = (0..sextets.len() * 6 / 8).map(byte).collect();
    if encode(&bytes) != text || bytes.len() != count * id_type.width() {
        return None;
    }
    let id = |bytes: &[u8]| match (id_type, bytes) {
        (IdType::I16, &[low, high]) => i64::from(i16::from_le_bytes([low, high])),
        (IdType::I32, &[a, b, c, d]) => i64::from(i32::from_le_bytes([a, b, c, d])),
        _ => bytes.iter().rev().fold(0, |value, &byte| value << 8 | i64::from(byte)),
    };
    bytes.chunks(id_type.width()).map(|bytes| i16::try_from(id(bytes)).ok().filter(|&id| id >= -1)).collect()
}

/// Memory that is not stable, which keeps the fused kernel out and so tests the base64 crate's path.
struct Unstable(Vec<u8>);

impl Memory for Unstable {
    fn size(&self) -> usize {
        self.0.len()
    }

    fn stable(&self) -> Option<&[u8]> {
        None
    }

    fn copy_to(&self, offset: usize, out: &mut [u8]) {
        self.0.copy_to(offset, out);
    }
}

/// Panics unless both of the real decoder's paths give what the naive one does.
pub fn assert_agrees(text: &[u8], id_type: IdType, count: usize) {
    let expected = naive_ids(text, id_type, count);
    let envelope = Envelope { shape: &[count, 1, 1], dtype: Some(id_type.name()), encoding: None };
    let memories: [Arc<dyn Memory>; 2] = [Arc::new(text.to_vec()), Arc::new(Unstable(text.to_vec()))];
    for memory in memories {
        let options = Options::default();
        let routing = wire::object("payload", memory, &envelope)
            .and_then(|source| assemble(&DecodePlan::as_sent(&source, &options), &options));
        let ids = routing.ok().map(|routing| {
            routing.storage.bytes().chunks(2).map(|id| i16::from_le_bytes([id[0], id[1]])).collect::<Vec<_>>()
        });
        assert!(ids == expected, "{count} ids of {} differ from the oracle's", id_type.name());
    }
}
