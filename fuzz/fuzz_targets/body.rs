//! The walk against jiter's own parser: whatever that accepts must give the same tree.
#![no_main]

use std::sync::Arc;

use jiter::JsonValue as Json;
use routed_experts_core::wire::json::{self, Builder, Detail, Fault, Leaf};

type Value = Json<'static>;

struct Tree<'a> {
    body: &'a [u8],
    skipped_text: bool,
}

impl Builder for Tree<'_> {
    type Value = Value;
    type List = Vec<Value>;
    type Object = Vec<(std::borrow::Cow<'static, str>, Value)>;
    type Error = Fault;

    fn leaf(&mut self, leaf: Leaf<'_>) -> Result<Value, Fault> {
        Ok(match leaf {
            Leaf::Bool(flag) => Json::Bool(flag),
            Leaf::Int(int) => Json::Int(int),
            Leaf::Float(float) => Json::Float(float),
            Leaf::Str(text) | Leaf::UnescapedText(text) => Json::Str(text.to_owned().into()),
            Leaf::Text(range) => {
                self.skipped_text = true;
                Json::Str(String::from_utf8_lossy(&self.body[range]).into_owned().into())
            }
            Leaf::BigInt(_) => return Err(Fault::NotUnicode), // jiter's own parser has no value for it
            Leaf::Null | Leaf::Count(_) | Leaf::Rows(_) => Json::Null,
        })
    }

    fn new_list(&mut self) -> Result<Self::List, Fault> {
        Ok(Vec::new())
    }

    fn push(&mut self, list: &mut Self::List, item: Value) -> Result<(), Fault> {
        list.push(item);
        Ok(())
    }

    fn end_list(&mut self, list: Self::List) -> Value {
        Json::Array(Arc::new(list))
    }

    fn new_object(&mut self) -> Result<Self::Object, Fault> {
        Ok(Vec::new())
    }

    fn insert(&mut self, object: &mut Self::Object, key: &str, value: Value) -> Result<(), Fault> {
        object.push((key.to_owned().into(), value));
        Ok(())
    }

    fn end_object(&mut self, object: Self::Object) -> Value {
        Json::Object(Arc::new(object))
    }
}

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let mut tree = Tree { body, skipped_text: false };
    let whole = json::parse(body, &mut tree, Detail::Everything, None);
    let lean = json::parse(body, &mut Tree { body, skipped_text: false }, Detail::RoutingOnly, None);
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
