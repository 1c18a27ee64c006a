//! NeMo-RL's prefix, shapeless text, and the objects around base64.
#![no_main]

use std::sync::Arc;

use routed_experts_core::Layout;
use routed_experts_core::wire::{self, Envelope};
use routed_experts_fuzz::assert_aligned_or_refused;

libfuzzer_sys::fuzz_target!(|input: ([u8; 4], [usize; 3], u8, Option<u8>, &[u8])| {
    let (settings, dims, kind, start, text) = input;
    let kind = usize::from(kind);
    let shape = dims.map(|dim| if kind < 200 { dim % 5 } else { dim });
    let dtype = ["uint8", "uint16", "int16", "int32", "int8"][kind % 5];
    let envelope = Envelope { shape: &shape, dtype: Some(dtype), encoding: [None, Some("base64")][kind % 2] };
    let layout = Layout::new(1, 2, 8, &[], &[]).unwrap();
    let nemo = [format!("nrlre1:{dtype}:{}x{}x", shape[0], shape[1]).as_bytes(), text].concat();
    for source in [
        wire::text("payload", Arc::new(text.to_vec()), Some(&layout)),
        wire::text("payload", Arc::new(nemo), None),
        wire::object("payload", Arc::new(text.to_vec()), &envelope)
            .and_then(|source| source.placed(start.map(Into::into), 0)),
    ]
    .into_iter()
    .flatten()
    {
        assert_aligned_or_refused(&source, settings);
    }
});
