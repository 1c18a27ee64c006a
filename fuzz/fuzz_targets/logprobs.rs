//! The tight loops for logprobs and token ids, against jiter.
#![no_main]

use routed_experts_fuzz::lists::{assert_read_as_jiter_reads, expand};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    assert_read_as_jiter_reads(&expand(input));
});
