//! Any header, in a file whose framing is right often enough to reach the parser.
#![no_main]

use std::sync::Arc;

use routed_experts_core::wire;
use routed_experts_fuzz::{assert_aligned_or_refused, oracle};

const GOOD: &[u8] = b"{'descr': '|u1', 'fortran_order': False, 'shape': (3, 1, 2), }";

libfuzzer_sys::fuzz_target!(|input: ([u8; 4], u8, u8, u8, u8, &[u8])| {
    let (settings, version, ids, keep_before, keep_after, splice) = input;
    let (before, after) = (usize::from(keep_before).min(GOOD.len()), usize::from(keep_after).min(GOOD.len()));
    let header = [&GOOD[..before], splice, &GOOD[GOOD.len() - after..]].concat();
    let length = (header.len() as u32 + u32::from(version / 64)).to_le_bytes();
    let length = &length[..if version % 4 == 1 { 2 } else { 4 }];
    let file = [b"\x93NUMPY", &[version % 4, 0][..], length, &header, &vec![1; ids.into()]].concat();
    if let Ok(source) = wire::text("payload", Arc::new(oracle::encode(&file)), None) {
        assert!(source.shape.ids() * source.id_type.width() <= ids.into());
        assert_aligned_or_refused(&source, settings);
    }
});
