"""A small tokenizer on which the real Qwen3 renderer runs."""

from transformers import AutoTokenizer


def save_tokenizer(folder):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.add_tokens([f"<{slash}{tag}>" for tag in ("think", "tool_call", "tool_response") for slash in ("", "/")])
    # The renderer takes the unknown token's id to mean that a marker is absent.
    tokenizer.unk_token = "<empty_output>"
    tokenizer.save_pretrained(folder)
    return tokenizer
