//! Choices that begin alike, whole and in pieces: each gets its own ids, and damage in any of them is found.
#![no_main]

use routed_experts_fuzz::groups::assert_group_reads_as_its_choices;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut decisions = input.iter().map(|&byte| usize::from(byte));
    assert_group_reads_as_its_choices(&mut |end| decisions.next().unwrap_or(1) % end);
});
