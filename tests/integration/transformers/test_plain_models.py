"""The probe: `layout=` on a torch model that is written by hand, and the precision in which the probe runs."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from families import DEVICE, tiny_model
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import routed_experts as rx
from routed_experts.torch import RouterReplay, UnsupportedModelError

WIDTH, EXPERTS, TOP_K = 16, 8, 2
LAYOUT = rx.MoeLayout(layers=3, top_k=TOP_K, num_experts=EXPERTS, dense_layers=[0])
TOKENS = torch.from_numpy(np.random.default_rng(0).integers(1, 30, (2, 9))).to(DEVICE)
ROWS = np.random.default_rng(1).random((2, 8, 3, EXPERTS)).argsort()[..., :TOP_K]
SAMPLES = [rx.Sample(tokens, rows) for tokens, rows in zip(TOKENS.tolist(), ROWS, strict=True)]


class Moe(nn.Module):
    """One module scores, chooses and runs the experts. The oracle sets `by_hand`, with -1 for the own choice."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(WIDTH, EXPERTS)
        self.experts = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 4)
        self.by_hand = None

    def forward(self, x):
        scores = self.gate(x).softmax(-1)
        weights, chosen = scores.topk(TOP_K)
        if self.by_hand is not None:
            chosen = torch.where(self.by_hand < 0, chosen, self.by_hand)
            weights = scores.gather(-1, chosen)
        return x + torch.einsum("btk,btkij,btj->bti", weights, self.experts[chosen], x)


CONTAINERS = {
    "list": nn.ModuleList,
    "sequential": lambda blocks: nn.Sequential(*blocks),
    "dict": lambda blocks: nn.ModuleDict({str(number): block for number, block in enumerate(blocks)}),
}


class Model(nn.Module):
    def __init__(self, container="list", *, is_checkpointed=False):
        super().__init__()
        torch.manual_seed(0)
        self.config = SimpleNamespace(model_type="mine")  # as in minGPT
        self.is_checkpointed = is_checkpointed
        # As many parts as layers, so that this could be taken for the list of layers.
        blocks = CONTAINERS[container]([nn.Linear(WIDTH, WIDTH), Moe(), Moe()])
        self.body = nn.ModuleDict({"embed": nn.Embedding(30, WIDTH), "blocks": blocks, "head": nn.Linear(WIDTH, 30)})
        self.to(DEVICE)

    def forward(self, tokens):
        x = self.body.embed(tokens)
        for block in self.body.blocks.children():
            x = checkpoint(block, x, use_reentrant=False) if self.is_checkpointed else block(x)
        return self.body.head(x)


def forced_by_hand():
    oracle = Model()
    rows = torch.from_numpy(np.pad(ROWS, [(0, 0), (0, 1), (0, 0), (0, 0)], constant_values=-1)).to(DEVICE)
    for layer in LAYOUT.moe_layers:
        oracle.body.blocks[layer].by_hand = rows[:, :, layer]
    return oracle


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("container", CONTAINERS)
def test_logits_and_gradients_are_those_of_routers_forced_by_hand(container, is_checkpointed):
    model, oracle = Model(container, is_checkpointed=is_checkpointed), forced_by_hand()
    replay = RouterReplay(model, layout=LAYOUT, guard=False)
    assert replay.layout == LAYOUT
    with replay.force(SAMPLES):
        logits = model(TOKENS)
    expected = oracle(TOKENS)
    torch.testing.assert_close(logits, expected)
    assert not torch.allclose(model(TOKENS), expected, atol=1e-2)
    for output in (logits, expected):
        output.square().sum().backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in oracle.parameters()])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: torch.compile(model, backend="eager"),
        lambda model: get_peft_model(model, LoraConfig(target_modules=["head"])),
    ],
    ids=["compile", "lora"],
)
def test_inside_a_wrapper_and_called_by_keyword(wrap):
    model = wrap(Model())
    with RouterReplay(model, layout=LAYOUT, guard=False).force(SAMPLES), torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(model(tokens=TOKENS), forced_by_hand()(TOKENS))


def test_the_guard_follows_the_models_own_routing():
    model = Model()
    replay = RouterReplay(model, layout=LAYOUT)
    with replay.capture() as seen:
        free = model(TOKENS)
    samples = [
        rx.Sample(tokens, rows[:-1]) for tokens, rows in zip(TOKENS.tolist(), seen.ids.cpu().numpy(), strict=True)
    ]
    with replay.force(samples):
        torch.testing.assert_close(model(TOKENS), free)
    metrics = replay.metrics()
    assert (metrics["routing/forced_fraction"], metrics["routing/rejected_fraction"]) == (1, 0)


def test_a_top_k_in_a_hook_is_not_taken_for_a_router():
    def log_the_best_experts(moe, args, output=None):
        moe.gate(args[0]).topk(TOP_K)

    model = Model()
    for layer in LAYOUT.moe_layers:
        model.body.blocks[layer].register_forward_pre_hook(log_the_best_experts)
        model.body.blocks[layer].register_forward_hook(log_the_best_experts)
    with RouterReplay(model, layout=LAYOUT, guard=False).force(SAMPLES):
        torch.testing.assert_close(model(TOKENS), forced_by_hand()(TOKENS))


def test_tokens_are_checked():
    model = Model()
    with pytest.raises(rx.AlignmentError), RouterReplay(model, layout=LAYOUT).force(SAMPLES):
        model(TOKENS.flip(1))


@pytest.mark.parametrize(
    ("layout", "reason"),
    [
        (rx.MoeLayout(3, TOP_K + 1, EXPERTS), "no module picks the top 3 of 8"),
        (rx.MoeLayout(4, TOP_K, EXPERTS), "not in a list of 4 layers"),
        (rx.MoeLayout(3, TOP_K, EXPERTS), "layer 0 has experts, but no top-k"),
    ],
)
def test_a_layout_that_is_not_the_models(layout, reason):
    with pytest.raises(UnsupportedModelError, match=reason):
        RouterReplay(Model(), layout=layout)


def test_a_model_without_a_layout_is_told_to_pass_one():
    model = Model()
    del model.config
    with pytest.raises(UnsupportedModelError, match="pass layout="):
        RouterReplay(model)
    with pytest.raises(TypeError, match="layout must be a MoeLayout"):
        RouterReplay(model, layout={"layers": 3})


def test_a_transformers_model_takes_a_layout_too(model):
    layout = RouterReplay(copy.deepcopy(model)).layout
    policy = get_peft_model(model, LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))
    replay = RouterReplay(policy, layout=layout)
    with replay.capture() as seen:
        policy(input_ids=TOKENS)
    assert seen.ids.shape == (*TOKENS.shape, layout.layers, layout.top_k)


@pytest.mark.parametrize(
    ("declared", "around", "expected"),
    [(None, None, torch.bfloat16), (torch.float16, None, torch.float16), (None, torch.float16, torch.float16)],
)
def test_the_probe_runs_half_precision_attention_in_the_models_own_type(declared, around, expected):
    AttentionInterface.register("half_only", sdpa_attention_forward)
    kind = torch.device(DEVICE).type
    model, seen = tiny_model("qwen3_moe", experts_implementation="eager"), []
    model.config.dtype, model.config._attn_implementation = declared, "half_only"
    model.model.layers[0].register_forward_pre_hook(lambda *_: seen.append(torch.get_autocast_dtype(kind)))
    default = torch.get_autocast_dtype(kind)
    torch.set_autocast_dtype(kind, torch.float16)  # CUDA's default
    try:
        with torch.autocast(kind, around, enabled=around is not None):
            RouterReplay(model)
    finally:
        torch.set_autocast_dtype(kind, default)
    assert seen == [expected]
