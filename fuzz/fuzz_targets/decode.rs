//! Both decoding paths against the naive oracle, on raw text and on valid text with one byte changed.
#![no_main]

use routed_experts_fuzz::oracle::{WIRE_TYPES, assert_agrees, encode};

libfuzzer_sys::fuzz_target!(|input: (u8, u16, Option<(u16, u8)>, &[u8])| {
    let (kind, zeros, damage, bytes) = input;
    let id_type = WIRE_TYPES[usize::from(kind % 4)];
    let padding = bytes.iter().rev().take(2).filter(|&&byte| byte == b'=').count();
    assert_agrees(bytes, id_type, (bytes.len() / 4 * 3).saturating_sub(padding) / id_type.width());

    // Zeros are valid ids of any type, and carry the fuzzer's bytes into the fused kernel.
    let zeros = vec![0; usize::from(zeros % 1024)];
    let bytes = [&zeros, bytes, &zeros].concat();
    let mut text = encode(&bytes);
    if let Some((offset, byte)) = damage.filter(|&(offset, _)| usize::from(offset) < text.len()) {
        text[usize::from(offset)] = byte;
    }
    assert_agrees(&text, id_type, bytes.len() / id_type.width());
});
