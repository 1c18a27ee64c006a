"""Counts what the routers really did, without the library.

No token occurs twice, and channel 0 of the hidden state carries it through the model. So a hook on a router knows the
token of each row from Megatron's own data flow, and looks up the experts that it should get.
"""

from collections import Counter
from functools import partial

import torch
from megatron.core.transformer.moe.router import TopKRouter
from trainers import VOCABULARY


def watch(chunks, table, layer_of=lambda number: number - 1):
    """Gives a live count by phase and verdict: "forced", "own" for a row that is rightly left alone, or "wrong"."""
    counts = Counter()
    for name, module in torch.nn.ModuleList(chunks).named_modules():
        if isinstance(module, TopKRouter):
            rows = None if ".mtp." in name else torch.tensor(table[:, layer_of(module.layer_number)])
            module.register_forward_hook(partial(_judge, counts, rows))
    return counts


@torch.no_grad()
def _judge(counts, rows, router, inputs, outputs):
    hidden = inputs[0].flatten(0, -2)
    tokens = (hidden[:, 0] * VOCABULARY).round().long()
    expected, is_forced = (hidden @ router.weight.T).topk(router.topk).indices, torch.zeros_like(tokens).bool()
    if getattr(router, "is_hash_layer", False):
        expected = router.tid2eid[tokens].long()
    elif rows is not None:
        is_forced = rows[tokens, 0] >= 0
        expected = torch.where(is_forced[:, None], rows[tokens], expected)
    chosen = outputs[1]
    is_right = (torch.zeros_like(chosen).scatter(1, expected, True) == chosen).all(dim=1)
    phase = "forward" if torch._C._current_graph_task_id() < 0 else "recompute"
    for verdict, which in {"forced": is_right & is_forced, "own": is_right & ~is_forced, "wrong": ~is_right}.items():
        counts[f"{phase} {verdict}"] += int(which.sum())


def forced_routings(table, samples, layout):
    """How many times a router should be forced in one pass over the samples, on all ranks together."""
    return sum(int((table[sample.token_ids, 0, 0] >= 0).sum()) for sample in samples) * len(layout.moe_layers)
