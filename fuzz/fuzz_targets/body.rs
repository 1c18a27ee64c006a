//! The walk against jiter's own parser: whatever that accepts must give the same tree.
#![no_main]

use jiter::JsonValue as Json;
use routed_experts_core::wire::json::{self, Detail};
use routed_experts_fuzz::tree::Tree;

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let describe = &|text: &[u8]| String::from_utf8_lossy(text).into_owned();
    let mut tree = Tree { body, describe, skipped_text: false };
    let whole = json::parse(body, &mut tree, Detail::Everything, None);
    let lean = json::parse(body, &mut Tree { body, describe, skipped_text: false }, Detail::RoutingOnly, None);
    assert!(whole.is_err() || lean.is_ok());
    match (Json::parse(body, true), whole) {
        // Compared as text, because NaN is not equal to itself.
        (Ok(expected), Ok(got)) => assert_eq!(format!("{got:?}"), format!("{expected:?}")),
        (Ok(_), Err(fault)) => assert!(format!("{fault:?}").contains("Limit"), "{fault:?}"),
        // What lies inside routing text is for the decoder to refuse.
        (Err(error), Ok(_)) => assert!(tree.skipped_text, "{error}"),
        (Err(_), Err(_)) => {}
    }
});
