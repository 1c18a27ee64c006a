"""A Qwen3-MoE that is trained for a few seconds, until it reasons, answers and stops as a chat model does."""

import random
from importlib.resources import files

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast, Qwen3MoeConfig, Qwen3MoeForCausalLM

# Qwen3's own, which drops the reasoning of earlier turns.
CHAT_TEMPLATE = (files("trl") / "chat_templates" / "qwen3.jinja").read_text()
QUESTION_WORDS = ["why", "is", "the", "sky", "blue", "name", "a", "river", "go", "on", "higher", "lower", "?", "."]
THOUGHT_WORDS = ["well", "perhaps", "so", "then", "wait"]


def conversation(rng):
    """One to three turns. The assistant thinks in words, and answers with a number."""
    messages = []
    for _ in range(rng.randint(1, 3)):
        question = " ".join(rng.choices(QUESTION_WORDS, k=rng.randint(1, 8)))
        thought = " ".join(rng.choices(THOUGHT_WORDS, k=rng.randint(1, 6)))
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "reasoning_content": thought, "content": str(rng.randint(1, 20))})
    return messages


def make_tokenizer():
    bpe = ByteLevelBPETokenizer()
    words = [*QUESTION_WORDS, *THOUGHT_WORDS]
    bpe.train_from_iterator(
        [*words, " ".join(words), "user", "assistant", "\n\n"], min_frequency=1, show_progress=False
    )
    bpe.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    bpe.add_tokens([f"<{slash}{tag}>" for tag in ("think", "tool_call", "tool_response") for slash in ("", "/")])
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=CHAT_TEMPLATE
    )


def save_tiny_model(folder):
    torch.manual_seed(0)
    rng, tokenizer = random.Random(0), make_tokenizer()
    config = Qwen3MoeConfig(
        vocab_size=len(tokenizer),
        eos_token_id=tokenizer.eos_token_id,
        max_position_embeddings=2048,
        hidden_size=64,
        intermediate_size=64,
        moe_intermediate_size=16,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=32,
        num_hidden_layers=4,
        mlp_only_layers=[0],  # a dense layer, which vLLM sends as zeros
        num_experts=32,
        num_experts_per_tok=4,
        norm_topk_prob=True,
    )
    model = Qwen3MoeForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(120):
        conversations = [conversation(rng) for _ in range(4)]
        batch = tokenizer.apply_chat_template(conversations, padding=True, return_tensors="pt")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        # Only a last turn has reasoning. Learn from those alone, so that the model reasons in every turn.
        for row in labels:
            row[: row.tolist().index(tokenizer.convert_tokens_to_ids("<think>"))] = -100
        model(**batch, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
