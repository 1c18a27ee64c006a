//! Judges how a list of logprobs or of token ids is read, by jiter's own tree of the same text.

use jiter::JsonValue as Json;
use routed_experts_core::wire::json::{self, Detail, Node, UNNAMED};

/// Each byte from 0xe0 on stands for one of these, so that a few random bytes make a nearly clean list.
pub const PHRASES: [&str; 20] = [
    r#"{"token":"a\n\u00e9é","logprob":-0.01359148882329464,"bytes":[97,10,195,169],"top_logprobs":[]},"#,
    r#"{"token":" the longest of tokens","bytes":[32,116,104,101,32,108,111,110,103,101,115,116,32,111],"logprob":-0.0},"#,
    r#"{"token_id":1451,"logprob":-9.925291061401367,"rank":185,"top_logprobs":[{"token_id":7,"logprob":-1}]},"#,
    r#"{"token":"token_id:7","logprob":-1.9073468138230965e-06,"bytes":null,"top_logprobs":null},"#,
    r#"[-1.9561338424682617,2992,null],"#,
    r#"[-3.4028234663852886e+38,0,"\""],"#,
    "-0.00006067568756407127,",
    "49152,0,203,7,10000000,",
    "1318,26718,12929,10087,7254,372,312,2164,",
    r#"{"token":""#,
    r#"{"token_id":"#,
    r#"","logprob":"#,
    r#","logprob":"#,
    r#","bytes":["#,
    r#","top_logprobs":["#,
    "]}",
    "null",
    "-0.",
    "5000000149011612",
    "e-",
];

pub fn expand(input: &[u8]) -> Vec<u8> {
    let phrase = |byte: u8| PHRASES.get(usize::from(byte.checked_sub(0xe0)?));
    let items: Vec<u8> =
        input.iter().flat_map(|&byte| phrase(byte).map_or(vec![byte], |text| (*text).into())).collect();
    [b"[", items.strip_suffix(b",").unwrap_or(&items), b"]"].concat()
}

/// Says whether `list` was valid JSON.
pub fn assert_read_as_jiter_reads(list: &[u8]) -> bool {
    let parse = |key: &str| {
        let body = [b"{\"", key.as_bytes(), b"\":", list, b"}"].concat();
        // It is valid wherever the walk that skips nothing says so. The `body` fuzz target holds that one to jiter.
        let parsed = json::parse(&body, Detail::Reply, None);
        assert_eq!(parsed.is_ok(), json::parse(&body, Detail::Everything, None).is_ok(), "{}", body.escape_ascii());
        parsed.ok().and_then(|parsed| parsed.nodes.into_iter().nth(2))
    };
    let (logprobs, ids, _) = (parse("logprobs"), parse("token_ids"), parse("unread"));
    let Ok(Json::Array(items)) = Json::parse(list, true) else { return false };
    let Some(Node::Logprobs(logprobs)) = logprobs else { return false };

    let (values, named): (Vec<_>, Vec<_>) = items.iter().map(entry).unzip();
    let is_same = |(a, b): (&f32, &f32)| a == b || (a.is_nan() && b.is_nan());
    assert!(values.len() == logprobs.values.len() && values.iter().zip(&logprobs.values).all(is_same), "{items:?}");
    assert_eq!(logprobs.token_ids, named, "{items:?}");
    let expected: Option<Vec<_>> = items.iter().map(|item| integer(item).filter(|id| *id >= 0)).collect();
    assert_eq!(if let Some(Node::TokenIds(ids)) = ids { Some(ids) } else { None }, expected);
    true
}

fn entry(item: &Json<'_>) -> (f32, i32) {
    let (value, id) = match item {
        Json::Array(items) => (items.first(), items.get(1).and_then(integer)),
        Json::Object(members) => {
            let last = |name| members.iter().rfind(|(key, _)| key == name).map(|(_, value)| value);
            let in_text = || match last("token")? {
                Json::Str(text) => {
                    text.strip_prefix("token_id:").filter(|id| !id.starts_with(['+', '-']))?.parse().ok()
                }
                _ => None,
            };
            (last("logprob"), last("token_id").and_then(integer).or_else(in_text))
        }
        _ => (Some(item), None),
    };
    let value = match value {
        Some(&Json::Float(value)) => value as f32,
        Some(&Json::Int(value)) => value as f64 as f32,
        _ => f32::NAN,
    };
    (value, id.unwrap_or(UNNAMED))
}

fn integer(item: &Json<'_>) -> Option<i32> {
    if let Json::Int(int) = item { (*int).try_into().ok() } else { None }
}
