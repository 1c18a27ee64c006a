//! Which keys of a reply matter, and what each one holds. A value counts as routing only under one of these keys.
//!
//! The Python package searches a reply with the same lists. Any key that is not named here is skipped by the
//! parser, so Python never sees it.

/// Lists of choices. An in-process engine calls its list `outputs`.
const CHOICE_LISTS: &[&str] = &["choices", "outputs"];
/// The list of items in a body of the Responses API, which has no choices.
const OUTPUT_ITEMS: &str = "output";
/// Objects that may hold routing, at any depth of a reply or a choice. The last one is LiteLLM's.
const PARTS: &[&str] = &["meta_info", "sglext", "message", "delta", "nvext", "engine_data", "provider_specific_fields"];
/// The path from a line of `vllm run-batch` to the reply in it.
const BATCH_PATH: &[&str] = &["response", "body"];
/// A choice's whole routing, or the completion part of the split form.
const PAYLOADS: &[&str] = &["routed_experts", "completion_routed_experts", "moe_topk_indices"];
/// The prompt part of the split form.
const PROMPT_PAYLOAD: &str = "prompt_routed_experts";
/// megatron-core repeats the prompt's rows beside the whole. They are routing, but never needed.
const COPIES: &[&str] = &["prompt_moe_topk_indices"];
/// vLLM lists here the keys of the objects that hold the routing, if it has put that in a store.
const STORED_ROUTING: &str = "aux_objects";
/// Fireworks puts one token's routing in each entry of the logprobs.
pub const PER_TOKEN_PAYLOAD: &str = "routing_matrix";

/// What a JSON value means, going by the keys that lead to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The reply, an object in it that may hold routing, or a list of such objects.
    Container,
    /// A routing payload: text, an object with `data`, or nested lists.
    Payload,
    /// The `data` of a payload.
    Data,
    /// A list of token ids, or a list of those with one for each choice.
    TokenIds,
    /// A list of logprobs, or an object around one.
    Logprobs,
    /// The model's text. The parser only reports whether it is empty.
    GeneratedText,
    /// A count, a name or an error, which is read whole.
    Metadata,
    /// Validated as JSON, but not turned into a value.
    Skipped,
}

impl Place {
    /// Every list of keys above, by name.
    pub const KEYS: [(&str, &[&str]); 9] = [
        ("choice_lists", CHOICE_LISTS),
        ("output_items", &[OUTPUT_ITEMS]),
        ("stored_routing", &[STORED_ROUTING]),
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
            (Self::Container, _) => Self::member_of_container(key),
            (Self::Payload, b"data") => Self::Data,
            (Self::Logprobs, b"content" | b"token_logprobs") => Self::Logprobs,
            // prime-rl packs logprobs as base64, and says with `offsets` where each token's begin.
            (Self::Logprobs, b"offsets") => Self::TokenIds,
            (Self::Logprobs, b"data" | b"dtype" | b"shape" | b"format") => Self::Metadata,
            (Self::Logprobs, _) if key != PER_TOKEN_PAYLOAD.as_bytes() => Self::Skipped,
            (Self::Skipped, _) => Self::Skipped,
            _ => Self::Metadata,
        }
    }

    fn member_of_container(key: &[u8]) -> Self {
        let is_in = |names: &[&str]| names.iter().any(|name| name.as_bytes() == key);
        match key {
            b"text" | b"content" => Self::GeneratedText,
            b"logprobs" | b"output_token_logprobs" | b"completion_logprobs" | b"compact_logprobs" => Self::Logprobs,
            b"log_probs" | b"generation_log_probs" => Self::Logprobs,
            b"index" | b"id" | b"request_id" | b"custom_id" | b"object" | b"output_mode" => Self::Metadata,
            b"usage" | b"prompt_tokens" | b"completion_tokens" | b"output_token_logprobs_length" => Self::Metadata,
            b"finish_reason" | b"error" | b"detail" | b"status_code" => Self::Metadata,
            _ if key.ends_with(b"_ids") => Self::TokenIds,
            _ if is_in(CHOICE_LISTS) || is_in(PARTS) || is_in(BATCH_PATH) || is_in(&[OUTPUT_ITEMS]) => Self::Container,
            _ if is_in(&[STORED_ROUTING]) => Self::Metadata,
            _ if is_in(PAYLOADS) || is_in(&[PROMPT_PAYLOAD]) || is_in(COPIES) => Self::Payload,
            _ => Self::Skipped,
        }
    }

    /// The place of a list's items.
    pub fn item(self) -> Self {
        if matches!(self, Self::Container | Self::TokenIds | Self::Skipped) { self } else { Self::Metadata }
    }

    /// Whether a string here is routing text.
    pub fn holds_text(self) -> bool {
        matches!(self, Self::Payload | Self::Data)
    }
}
