//! Sweeps over every length, offset and byte, against the naive oracle.

mod oracle;

use oracle::{WIRE_TYPES, assert_agrees, encode, naive_ids};
use routed_experts_core::IdType;

/// Long enough for a head, two steps of the fused kernel and a tail.
const SPAN: usize = 500;

fn ids(count: usize, id_type: IdType) -> Vec<i64> {
    let limit = if id_type == IdType::U8 { 256 } else { 32_000 };
    (0..count as i64).map(|index| (index * index * 31 + index * 7 + 5) % limit).collect()
}

fn text(ids: &[i64], id_type: IdType) -> Vec<u8> {
    encode(&ids.iter().flat_map(|id| id.to_le_bytes().into_iter().take(id_type.width())).collect::<Vec<_>>())
}

#[test]
fn the_oracle_matches_rfc_4648() {
    assert_eq!(encode(b"fooba"), b"Zm9vYmE=");
    assert_eq!(naive_ids(b"Zm8=", IdType::U8, 2), Some(vec![102, 111]));
    assert_eq!(naive_ids(b"Zm9=", IdType::U8, 2), None);
}

#[test]
fn every_length_around_the_vector_block_and_task_sizes() {
    for id_type in WIRE_TYPES {
        let block = (12 << 10) / id_type.width();
        for count in (0..SPAN).chain(block - 4..block + 4).chain((128 << 10) - 1..(128 << 10) + 2) {
            let text = text(&ids(count, id_type), id_type);
            assert!(naive_ids(&text, id_type, count).is_some());
            assert_agrees(&text, id_type, count);
        }
    }
}

#[test]
fn a_bad_character_at_every_offset() {
    for id_type in WIRE_TYPES {
        let good = text(&ids(SPAN, id_type), id_type);
        for (offset, bad) in (0..good.len()).zip([b'=', b'\n', b'-', 0x80 | b'A', b'='].into_iter().cycle()) {
            let mut text = good.clone();
            text[offset] = bad;
            assert_agrees(&text, id_type, SPAN);
        }
    }
}

#[test]
fn every_byte_as_a_character() {
    let mut text = text(&ids(SPAN, IdType::U8), IdType::U8);
    for byte in 0..=u8::MAX {
        text[200] = byte;
        assert_agrees(&text, IdType::U8, SPAN);
    }
}

#[test]
fn padding_at_the_end_of_an_inner_block() {
    let block = 12 << 10;
    let text = [text(&vec![0; block - 1], IdType::U8), text(&[0; 3], IdType::U8)].concat();
    assert_eq!(naive_ids(&text, IdType::U8, block + 3), None);
    assert_agrees(&text, IdType::U8, block + 3);
}

#[test]
fn an_extreme_id_at_every_index() {
    for id_type in [IdType::U16, IdType::I16, IdType::I32] {
        for index in 0..SPAN {
            for extreme in [-1, -2, 32_767, 32_768, 65_535, 65_536, i32::MIN.into()] {
                let mut ids = ids(SPAN, id_type);
                ids[index] = extreme;
                assert_agrees(&text(&ids, id_type), id_type, SPAN);
            }
        }
    }
}
