//! A body in pieces against the same body whole: the same tree, the same ids and the same refusals.
#![no_main]

use std::sync::Arc;

use routed_experts_core::decode::push::{BodyReader, Item};
use routed_experts_core::wire::{self, Envelope};
use routed_experts_core::{DecodePlan, IdType, Layout, Memory, Options, assemble};
use routed_experts_fuzz::oracle::encode;
use routed_experts_fuzz::tree::tree;

/// Decoding begins only after some kilobytes, so a few bytes of input stand for long pieces of routing.
fn expand(input: &[u8]) -> Vec<u8> {
    let int32: Vec<u8> = (0..1152).flat_map(|id: i32| (id % 199).to_le_bytes()).collect();
    let header = format!("{:<117}\n", "{'descr': '|u1', 'fortran_order': False, 'shape': (768, 3, 2), }");
    let expansion = |byte| match byte {
        0xf8 => encode(&int32),
        0xf9 => encode(&[b"\x93NUMPY\x01\x00\x76\x00", header.as_bytes(), &int32].concat()),
        0xfa => b"nrlre1:int32:192x3x2:".to_vec(),
        0xfb => br#"{"dtype":"int16","shape":[384,3,2],"data":""#.to_vec(),
        0xfc => br#"{"choices":[{"routed_experts":"#.to_vec(),
        _ => vec![byte],
    };
    input.iter().take(200).flat_map(|&byte| expansion(byte)).collect()
}

/// The text, and what it decodes to both by itself and as an object's `data`.
fn describe(memory: Arc<dyn Memory>, options: &Options) -> String {
    let mut text = vec![0; memory.size()];
    memory.copy_to(0, &mut text);
    if text.iter().any(|&char| char == b'?' || !char.is_ascii_graphic()) {
        return "not base64".to_owned(); // in pieces, an escape for such a character becomes '?'
    }
    let envelope = Envelope { shape: &[384, 3, 2], dtype: Some("int16"), encoding: None };
    let sources = [wire::text("", memory.clone(), options.layout.as_ref()), wire::object("", memory, &envelope)];
    let ids = sources.map(|source| {
        let routing = source.and_then(|source| assemble(&DecodePlan::as_sent(&source, options), options));
        routing.map(|routing| routing.storage.bytes().escape_ascii().to_string()).map_err(|error| error.kind)
    });
    format!("{} {ids:?}", text.escape_ascii())
}

libfuzzer_sys::fuzz_target!(|input: (u8, [u16; 3], &[u8])| {
    let (flags, sizes, input) = input;
    let flag = |bit: u8| flags >> bit & 1 == 1;
    let layout = flag(0).then(|| Layout::new(3, 2, if flag(1) { 150 } else { 300 }, &[], &[]).unwrap());
    let options = Options { layout, dtype: if flag(2) { IdType::U8 } else { IdType::I16 }, ..Options::default() };
    let body = expand(input);
    let as_event = flag(3) && !body.iter().any(|byte| b"\r\n".contains(byte));
    let sent = if as_event { [b"data: ", &body[..], b"\r\n\r\n"].concat() } else { body.clone() };

    let (mut reader, mut done) = (BodyReader::new(options.clone(), flag(4).then_some(sizes[0].into())), Vec::new());
    let (mut rest, mut sizes) = (&sent[..], sizes.into_iter().cycle());
    let mut read = Ok(());
    while !rest.is_empty() && read.is_ok() {
        let piece = rest.split_off(..rest.len().min(usize::from(sizes.next().unwrap()) + 1)).unwrap();
        read = reader.feed(piece, &mut done);
    }
    let read = read.and_then(|()| reader.finish(&mut done));
    if !matches!(body.trim_ascii_start().first(), Some(b'{' | b'[')) {
        return; // any other bytes are read as events, which must only not panic
    }

    let parse = |body: &[u8], describe: &dyn Fn(&[u8]) -> String| tree(body, describe).map(|tree| format!("{tree:?}"));
    let whole = parse(&body, &|text| describe(Arc::new(text.to_vec()), &options));
    let in_pieces = read.ok().and_then(|()| {
        let [Item::Body(document) | Item::Event(_, document)] = &done[..] else { panic!("expected one document") };
        parse(&document.json, &|index| {
            document.text(index).map_or(String::new(), |text| describe(text.clone(), &options))
        })
    });
    // A whole body refuses a control character in text that has escapes. In pieces, decoding does.
    let is_left_to_decoding = whole.is_none() && in_pieces.as_ref().is_some_and(|tree| tree.contains("not base64"));
    assert!(in_pieces == whole || is_left_to_decoding);
});
