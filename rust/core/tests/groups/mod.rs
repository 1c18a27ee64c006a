//! The choices of a group, read together, against each one decoded alone. The fuzzer shares this.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use routed_experts_core::decode::push::{BodyReader, Item};
use routed_experts_core::decode::{ahead, group};
use routed_experts_core::{DecodePlan, IdType, Layout, Memory, Options, Source, assemble, wire};

/// `below(n)` makes each decision, as a number below `n`. Returns how many parts were shared by several choices.
pub fn assert_group_reads_as_its_choices(below: &mut impl FnMut(usize) -> usize) -> usize {
    let (layers, top_k) = [(3, 2), (1, 1), (24, 8), (7, 5)][below(4)];
    let options = Options {
        layout: Some(Layout::new(layers, top_k, 200, &[], &[]).unwrap()),
        dtype: [IdType::I16, IdType::U8][below(2)],
        max_seq_len: (below(4) == 0).then(|| below(9000 / (layers * top_k))),
        ..Options::default()
    };
    let texts = texts_that_begin_alike(layers, top_k, below);
    let recognise = |memory: Arc<dyn Memory>| wire::text("", memory, options.layout.as_ref()).ok();
    let whole: Vec<_> = texts.iter().map(|text| recognise(Arc::new(text.clone()))).collect();
    let in_pieces = arrived(&texts, 1 + below(250) * below(250), &options).into_iter().map(recognise).collect();
    let decode_alone = |source: &Option<Source>| {
        let routing = assemble(&DecodePlan::as_sent(source.as_ref()?, &options), &options).ok()?;
        Some(routing.storage.bytes().to_vec())
    };
    let wanted: Vec<_> = whole.iter().filter_map(decode_alone).collect();

    let mut shared = 0;
    for sources in [&whole, &in_pieces] {
        let results = ahead::decode_each(&sources.iter().flatten().collect::<Vec<_>>(), &options);
        let plans: Vec<_> = results.iter().flatten().map(|source| DecodePlan::as_sent(source, &options)).collect();
        let group = group::assemble_group(&plans, &options).unwrap();
        let joined =
            |parts: &Vec<usize>| parts.iter().flat_map(|&part| group.parts[part].storage.bytes()).copied().collect();
        assert!(group.parts_of.iter().map(joined).collect::<Vec<Vec<u8>>>() == wanted);
        shared += group.parts_of.iter().map(Vec::len).sum::<usize>() - group.parts.len();
    }
    shared
}

/// In vLLM's form or SGLang's. Each is the one before with another length, other ids or damaged characters.
fn texts_that_begin_alike(layers: usize, top_k: usize, below: &mut impl FnMut(usize) -> usize) -> Vec<Vec<u8>> {
    let (row_ids, is_vllm, mut ids) = (layers * top_k, below(2) == 0, Vec::<u8>::new());
    let mut damage = (0, &b""[..]);
    let mut next_text = |_| {
        let rows = (below(90) * below(250) / row_ids).max(1);
        ids.truncate(rows * row_ids);
        let seed = below(250);
        ids.extend((ids.len()..rows * row_ids).map(|index| ((index * index + seed) % 199) as u8));
        let place = |fraction: usize, offset: usize, len: usize| (fraction * len / 249).saturating_sub(1 + offset);
        if below(2) == 0 {
            let index = place(below(250), below(8), ids.len());
            ids[index] = below(205) as u8; // sometimes out of range
        }
        let mut text = if is_vllm {
            let header = format!("{{'descr': '|u1', 'fortran_order': False, 'shape': ({rows}, {layers}, {top_k}), }}");
            STANDARD.encode([b"\x93NUMPY\x01\x00\x76\x00", format!("{header:<117}\n").as_bytes(), &ids].concat())
        } else {
            STANDARD.encode(ids.iter().flat_map(|&id| i32::from(id).to_le_bytes()).collect::<Vec<_>>())
        }
        .into_bytes();
        // Damage may repeat in the next text, which must not pass for being equal.
        match below(6) {
            0 => damage = (place(below(250), below(8), text.len()), [&b"!"[..], b"=", b"==", b"B"][below(4)]),
            1 => {}
            _ => damage = (0, b""),
        }
        text.iter_mut().skip(damage.0).zip(damage.1).for_each(|(char, new)| *char = *new);
        text
    };
    (0..5).map(&mut next_text).collect()
}

fn arrived(texts: &[Vec<u8>], piece: usize, options: &Options) -> Vec<Arc<dyn Memory>> {
    let choices: Vec<_> = texts.iter().map(|text| [br#"{"routed_experts":""#, &text[..], br#""}"#].concat()).collect();
    let body = [b"[", &choices.join(&b',')[..], b"]"].concat();
    let (mut reader, mut done) = (BodyReader::new(options.clone(), Some(body.len())), Vec::new());
    body.chunks(piece).for_each(|piece| reader.feed(piece, &mut done).unwrap());
    reader.finish(&mut done).unwrap();
    let [Item::Body(document)] = &done[..] else { panic!("expected one document") };
    (0..texts.len()).map(|index| document.text(index.to_string().as_bytes()).unwrap().clone()).collect()
}
