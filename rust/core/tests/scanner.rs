//! The scanner cuts out of a body in pieces just what the parser finds in the whole.

mod random;

use random::Random;
use routed_experts_core::decode::push::{BodyReader, Document, Item};
use routed_experts_core::wire::json::{self, Detail};
use routed_experts_core::{ErrorKind, Options, Result};

fn read(body: &[u8], piece: usize, options: &Options) -> Result<Vec<Item>> {
    let (mut reader, mut done) = (BodyReader::new(options.clone(), None), Vec::new());
    body.chunks(piece).try_for_each(|piece| reader.feed(piece, &mut done))?;
    reader.finish(&mut done).map(|()| done)
}

/// The JSON with each routing text back in its place, and how many there were.
fn restored(document: &Document) -> (String, usize) {
    let (mut json, cuts) =
        (document.json.clone(), json::parse(&document.json, Detail::Everything, None).unwrap().routing);
    for cut in cuts.iter().rev().map(|cut| cut.start + 1..cut.end - 1) {
        let memory = document.text(&document.json[cut.clone()]).expect("the scanner cut this text");
        let mut text = vec![0; memory.size()];
        memory.copy_to(0, &mut text);
        json.splice(cut, text);
    }
    (String::from_utf8(json).unwrap(), cuts.len())
}

fn value(random: &mut Random, depth: usize) -> String {
    const KEYS: [&str; 8] =
        ["choices", "nvext", "routed_experts", "routed\\u005fexperts", "data", "logprobs", "x", "a]"];
    let count = random.below(4);
    match random.below(if depth == 0 { 2 } else { 5 }) {
        0 => random.pick(&["null", "-1.5", "\"AAAA\"", "\"k05VTVBZ\""]).to_owned(),
        // Strings full of brackets and escapes, under a key that is never routing.
        1 => {
            let parts =
                ["]", "}", "{", "\\\"", "\\\\", "é", "\\\"routed_experts\\\":\\\"", "aaaaaaaaaaaaaaaaaaaaaaaaaaaaa"];
            format!("{{\"text\":\"{}\"}}", (0..random.below(12)).map(|_| random.pick(&parts)).collect::<String>())
        }
        2 => format!("[{}]", (0..count).map(|_| value(random, depth - 1)).collect::<Vec<_>>().join(", ")),
        _ => {
            let member = |_| format!("\"{}\": {}", random.pick(&KEYS), value(random, depth - 1));
            format!("{{{}}}", (0..count).map(member).collect::<Vec<_>>().join(","))
        }
    }
}

#[test]
fn only_routing_text_is_cut_out_wherever_the_pieces_end() {
    let (mut random, mut texts) = (Random(3), 0);
    for _ in 0..3_000 {
        let body = format!("{{\"logprobs\":{},\"choices\":{}}}", value(&mut random, 4), value(&mut random, 4));
        for piece in [1, 2, 63, 64, 65, body.len()] {
            let [Item::Body(document)] = &read(body.as_bytes(), piece, &Options::default()).unwrap()[..] else {
                panic!("expected one body: {body}")
            };
            let (json, cuts) = restored(document);
            assert_eq!(json, body);
            texts += cuts;
        }
    }
    assert!(texts > 500, "{texts}");
}

#[test]
fn events_end_at_blank_lines_of_any_kind() {
    let stream = ": ping\n\nevent: a\ndata: {\"routed_experts\":\ndata: \"AAAA\"}\n\ndata:[DONE]";
    for (newline, piece) in ["\n", "\r", "\r\n"].into_iter().flat_map(|newline| [(newline, 1), (newline, 99)]) {
        let done = read(stream.replace('\n', newline).as_bytes(), piece, &Options::default()).unwrap();
        let [Item::Event(name, first), Item::Event(no_name, last)] = &done[..] else { panic!("expected two events") };
        assert_eq!((&name[..], restored(first)), (&b"a"[..], ("{\"routed_experts\":\n\"AAAA\"}".to_owned(), 1)));
        assert_eq!((&no_name[..], &last.json[..]), (&b""[..], &b"[DONE]"[..]));
    }
}

#[test]
fn a_fault_after_a_cut_is_placed_in_the_body_as_it_came() {
    let body = format!("{{\"routed_experts\":\"{}\",!}}", "AAAA".repeat(5_000));
    let [Item::Body(document)] = &read(body.as_bytes(), 700, &Options::default()).unwrap()[..] else { panic!() };
    let fault = document.json.iter().position(|&byte| byte == b'!').unwrap();
    assert_eq!(document.original_offset(fault), body.len() - 2);
}

#[test]
fn limits_hold_before_the_body_ends() {
    let options = Options { max_bytes: 1_000, max_seq_len: Some(1 << 30), ..Options::default() };
    for (opening, repeated) in [("{\"routed_experts\":[", "[[1,2]],"), ("{\"x\":", "["), ("{\"choices\":", "[")] {
        let outcome = read((opening.to_owned() + &repeated.repeat(1_000)).as_bytes(), 50, &options);
        assert_eq!(outcome.err().map(|error| error.kind), Some(ErrorKind::Limit), "{opening}");
    }
}
