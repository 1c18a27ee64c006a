//! Where in a reply routing can be. Text that only looks like routing elsewhere is left alone.
//!
//! This is the one list of those places: the Python package reads it too.

/// Lists of choices. An in-process engine calls its list `outputs`.
const CHOICE_LISTS: &[&str] = &["choices", "outputs"];
/// Objects in a reply, in a choice or in each other that may hold routing. The last is LiteLLM's.
const PARTS: &[&str] = &["meta_info", "sglext", "message", "delta", "nvext", "engine_data", "provider_specific_fields"];
/// The way from a line of `vllm run-batch` to the reply in it.
const BATCH_PATH: &[&str] = &["response", "body"];
/// A choice's whole routing, or the completion part of the split form.
const PAYLOADS: &[&str] = &["routed_experts", "completion_routed_experts", "moe_topk_indices"];
/// The prompt part of the split form.
const PROMPT_PAYLOAD: &str = "prompt_routed_experts";
/// megatron-core repeats the prompt's rows beside the whole. They are routing, but never needed.
const COPIES: &[&str] = &["prompt_moe_topk_indices"];
/// Fireworks puts one token's routing in each entry of the logprobs.
const PER_TOKEN_PAYLOAD: &str = "routing_matrix";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The reply, or a part of it that may hold routing. A list of them is one too.
    Holder,
    /// A routing payload: text, an object with `data`, or nested lists.
    Payload,
    /// The `data` of a payload.
    Data,
    /// A list of token ids, or a list of those with one for each choice.
    TokenIds,
    Logprobs,
    Elsewhere,
}

impl Place {
    /// Every list of keys above, by name.
    pub const KEYS: [(&str, &[&str]); 7] = [
        ("choice_lists", CHOICE_LISTS),
        ("parts", PARTS),
        ("batch_path", BATCH_PATH),
        ("payloads", PAYLOADS),
        ("prompt_payload", &[PROMPT_PAYLOAD]),
        ("copies", COPIES),
        ("per_token_payload", &[PER_TOKEN_PAYLOAD]),
    ];

    /// The place of an object's member.
    pub fn member(self, key: &str) -> Self {
        let is_in = |lists: &[&[&str]]| lists.iter().any(|keys| keys.contains(&key));
        match self {
            Self::Holder if is_in(&[CHOICE_LISTS, PARTS, BATCH_PATH]) => Self::Holder,
            Self::Holder if is_in(&[PAYLOADS, &[PROMPT_PAYLOAD], COPIES]) => Self::Payload,
            Self::Holder if key.ends_with("_ids") => Self::TokenIds,
            Self::Holder if key.ends_with("logprobs") => Self::Logprobs,
            Self::Payload if key == "data" => Self::Data,
            _ => Self::Elsewhere,
        }
    }

    /// The place of a list's items.
    pub fn item(self) -> Self {
        if matches!(self, Self::Holder | Self::TokenIds) { self } else { Self::Elsewhere }
    }

    /// Whether a string here is routing text.
    pub fn holds_text(self) -> bool {
        matches!(self, Self::Payload | Self::Data)
    }

    /// Whether the JSON text of some logprobs may hold routing, so that they must be parsed and not skipped.
    pub fn may_hold_routing(logprobs: &[u8]) -> bool {
        memchr::memmem::find(logprobs, PER_TOKEN_PAYLOAD.as_bytes()).is_some()
    }
}
