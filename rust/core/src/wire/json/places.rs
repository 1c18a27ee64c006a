//! Where in a reply routing can be. Text that only looks like routing elsewhere is left alone.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The reply, or a part of it that may hold routing. A list of them is one too.
    Holder,
    /// A routing payload: text, an object with `data`, or nested lists.
    Payload,
    /// The `data` of a payload.
    Data,
    TokenIds,
    Logprobs,
    Elsewhere,
}

impl Place {
    /// The place of an object's member.
    pub fn member(self, key: &str) -> Self {
        match (self, key) {
            (Self::Holder, "choices" | "message" | "meta_info" | "sglext" | "nvext" | "engine_data") => Self::Holder,
            (Self::Holder, "routed_experts" | "prompt_routed_experts" | "completion_routed_experts") => Self::Payload,
            (Self::Holder, _) if key.ends_with("_ids") => Self::TokenIds,
            (Self::Holder, _) if key.ends_with("logprobs") => Self::Logprobs,
            (Self::Payload, "data") => Self::Data,
            _ => Self::Elsewhere,
        }
    }

    /// The place of a list's items.
    pub fn item(self) -> Self {
        if self == Self::Holder { self } else { Self::Elsewhere }
    }

    /// Whether a string here is routing text.
    pub fn holds_text(self) -> bool {
        matches!(self, Self::Payload | Self::Data)
    }
}
