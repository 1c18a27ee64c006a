//! Builds jiter's own values from our walk, so that trees can be compared.

use std::sync::Arc;

use jiter::JsonValue as Json;
use routed_experts_core::wire::json::{Builder, Fault, Leaf};

pub type Value = Json<'static>;

pub struct Tree<'a> {
    pub body: &'a [u8],
    /// Gives what stands in the tree for routing text.
    pub describe: &'a dyn Fn(&[u8]) -> String,
    pub skipped_text: bool,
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
            Leaf::Str(text) => Json::Str(text.to_owned().into()),
            Leaf::UnescapedText(text) => Json::Str((self.describe)(text.as_bytes()).into()),
            Leaf::Text(range) | Leaf::GuessedText(range) => {
                self.skipped_text = true;
                Json::Str((self.describe)(&self.body[range]).into())
            }
            Leaf::BigInt(_) => return Err(Fault::NotUnicode), // jiter's own parser has no value for it
            Leaf::Null | Leaf::Count(_) | Leaf::TokenIds(_) | Leaf::Rows(_) => Json::Null,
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
