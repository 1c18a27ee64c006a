//! What each place in a reply can hold. Text that only looks like routing elsewhere is left alone.
//!
//! The Python package finds routing by these same lists. Of a body, it only sees the keys that are named here.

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
pub const PER_TOKEN_PAYLOAD: &str = "routing_matrix";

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
    /// A list of logprobs, or an object around one.
    Logprobs,
    /// Generated text, of which it only matters whether there is any.
    Prose,
    /// A count, a name or an error, which is read whole.
    Fact,
    /// Checked, but not read.
    Unread,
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
    pub fn member(self, key: &[u8]) -> Self {
        match (self, key) {
            (Self::Holder, _) => Self::member_of_holder(key),
            (Self::Payload, b"data") => Self::Data,
            (Self::Logprobs, b"content" | b"token_logprobs") => Self::Logprobs,
            // prime-rl packs logprobs as base64, and says with `offsets` where each token's begin.
            (Self::Logprobs, b"offsets") => Self::TokenIds,
            (Self::Logprobs, b"data" | b"dtype" | b"shape" | b"format") => Self::Fact,
            (Self::Logprobs, _) if key != PER_TOKEN_PAYLOAD.as_bytes() => Self::Unread,
            (Self::Unread, _) => Self::Unread,
            _ => Self::Fact,
        }
    }

    fn member_of_holder(key: &[u8]) -> Self {
        let is_in = |names: &[&str]| names.iter().any(|name| name.as_bytes() == key);
        match key {
            b"text" | b"content" => Self::Prose,
            b"logprobs" | b"output_token_logprobs" | b"completion_logprobs" | b"compact_logprobs" => Self::Logprobs,
            b"index" | b"id" | b"request_id" | b"custom_id" | b"object" | b"output_mode" => Self::Fact,
            b"usage" | b"prompt_tokens" | b"completion_tokens" | b"output_token_logprobs_length" => Self::Fact,
            b"finish_reason" | b"error" | b"detail" | b"status_code" => Self::Fact,
            _ if key.ends_with(b"_ids") => Self::TokenIds,
            _ if is_in(CHOICE_LISTS) || is_in(PARTS) || is_in(BATCH_PATH) => Self::Holder,
            _ if is_in(PAYLOADS) || is_in(&[PROMPT_PAYLOAD]) || is_in(COPIES) => Self::Payload,
            _ => Self::Unread,
        }
    }

    /// The place of a list's items.
    pub fn item(self) -> Self {
        if matches!(self, Self::Holder | Self::TokenIds | Self::Unread) { self } else { Self::Fact }
    }

    /// Whether a string here is routing text.
    pub fn holds_text(self) -> bool {
        matches!(self, Self::Payload | Self::Data)
    }
}
