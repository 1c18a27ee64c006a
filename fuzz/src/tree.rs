//! Turns our flat parse into jiter's own values, so that trees can be compared.

use std::sync::Arc;

use jiter::JsonValue as Json;
use routed_experts_core::wire::json::{self, Detail, Node};

pub type Value = Json<'static>;

/// `describe` gives what stands in the tree for routing text. `None` if jiter has no value for a part of it.
pub fn tree(body: &[u8], describe: &dyn Fn(&[u8]) -> String) -> Option<Value> {
    value(&mut json::parse(body, Detail::Everything, None).ok()?.nodes.into_iter(), body, describe)
}

fn value(nodes: &mut impl Iterator<Item = Node>, body: &[u8], describe: &dyn Fn(&[u8]) -> String) -> Option<Value> {
    Some(match nodes.next()? {
        Node::Null => Json::Null,
        Node::Bool(flag) => Json::Bool(flag),
        Node::Int(int) => Json::Int(int),
        Node::Float(float) => Json::Float(float),
        Node::Str(contents) => Json::Str(json::unescape(body, contents).ok()?.into_owned().into()),
        Node::Text(range) => Json::Str(describe(&body[range]).into()),
        Node::EscapedText(range) => Json::Str(describe(json::unescape(body, range).ok()?.as_bytes()).into()),
        Node::List(items) => {
            Json::Array(Arc::new((0..items).map(|_| value(nodes, body, describe)).collect::<Option<_>>()?))
        }
        Node::Object(members) => {
            let member = |_| match value(nodes, body, describe)? {
                Json::Str(key) => Some((key, value(nodes, body, describe)?)),
                _ => unreachable!("a key is a string"),
            };
            Json::Object(Arc::new((0..members).map(member).collect::<Option<_>>()?))
        }
        _ => return None,
    })
}
