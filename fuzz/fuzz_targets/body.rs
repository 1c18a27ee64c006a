//! The walk against jiter's own parser: whatever that accepts must give the same tree, and what we skip is checked.
#![no_main]

use jiter::JsonValue as Json;
use routed_experts_core::wire::json::{self, Detail, ParseError};
use routed_experts_fuzz::tree::tree;

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let (whole, lean) = (json::parse(body, Detail::Everything, None), json::parse(body, Detail::Reply, None));
    // Only a reply refuses a payload that states something twice.
    assert!(whole.is_ok() == lean.is_ok() || matches!(lean, Err(ParseError::Refused(_))));
    let got = tree(body, &|text| String::from_utf8_lossy(text).into_owned());
    match (Json::parse(body, true), whole) {
        // Compared as text, because NaN is not equal to itself.
        (Ok(expected), Ok(_)) => assert_eq!(format!("{got:?}"), format!("{:?}", Some(expected))),
        (Ok(_), Err(fault)) => assert!(format!("{fault:?}").contains("Limit"), "{fault:?}"),
        // What lies inside routing text is for the decoder to refuse. jiter has no value for a lone surrogate.
        (Err(error), Ok(parsed)) => assert!(!parsed.routing.is_empty() || got.is_none(), "{error}"),
        (Err(_), Err(_)) => {}
    }
});
