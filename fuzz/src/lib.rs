//! What the fuzz targets share.

#[path = "../../rust/core/tests/groups/mod.rs"]
pub mod groups;
#[path = "../../rust/core/tests/lists/mod.rs"]
pub mod lists;
#[path = "../../rust/core/tests/oracle/mod.rs"]
pub mod oracle;
pub mod tree;

use routed_experts_core::decode::align::{self, Part, Tokens};
use routed_experts_core::{Options, Source, assemble};

/// Aligns a source in both ways. Whatever is accepted must have one row for each position.
pub fn assert_aligned_or_refused(source: &Source, [prompt, completion, start, flags]: [u8; 4]) {
    let flag = |bit: u8| flags >> bit & 1 == 1;
    let tokens = Tokens {
        prompt: (prompt % 8).into(),
        completion: (completion % 8).into(),
        start: flag(0).then_some((start % 16).into()),
    };
    let max_seq_len = flag(1).then_some(usize::from(start / 16));
    let options = Options {
        max_seq_len,
        allow_surplus: flag(2),
        fill_missing: flag(3),
        max_bytes: 1 << 20,
        ..Options::default()
    };
    let part = |present: bool| Part { field: "part", source: present.then_some(source) };
    for plan in [align::whole(source, tokens, &options), align::split(part(flag(4)), part(flag(5)), tokens, &options)] {
        if let Ok(routing) = plan.and_then(|plan| assemble(&plan, &options)) {
            let end = (tokens.prompt + tokens.completion).min(max_seq_len.unwrap_or(usize::MAX));
            assert_eq!(routing.shape.rows(), end.saturating_sub(routing.start));
            assert_eq!(routing.storage.bytes().len(), routing.shape.ids() * 2);
        }
    }
}
