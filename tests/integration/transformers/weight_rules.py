"""The formulas by which routers weigh their experts, written without any of replay's code.

A family's rule is found from its routers while nothing is attached. Forced experts must then be weighed by that rule.
"""

import re
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from families import EXPERTS
from torch.nn import functional

SCORES = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "square root of softplus": lambda logits: functional.softplus(logits).sqrt(),
}
ROUTER = re.compile(r"(Router|V1Gate|TopKGating|DbrxFFN|DogeCDMoE)$(?<!DbrxRouter)")


@dataclass
class Choice:
    """One call of a router. Each tensor has a row for each token."""

    logits: torch.Tensor
    experts: torch.Tensor
    weights: torch.Tensor


def read_choice(router, output):
    name = type(router).__name__
    if name == "Llama4Router":
        dense_weights, logits = output
        weights, experts = dense_weights.sort(descending=True)
        return Choice(logits, experts[:, : router.top_k], weights[:, : router.top_k])
    if name == "JetMoeTopKGating":
        order, _, sorted_weights, sizes, logits = output
        sorted_experts = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)).to(logits.device)
        by_token = order.argsort().view(len(logits), -1)
        return Choice(logits, sorted_experts[by_token], sorted_weights[by_token])
    if name == "DogeCDMoE":  # it shows only how many experts it has and picks
        return Choice(torch.empty(router.down_embed.num_embeddings), torch.empty(router.top_k), torch.empty(0))
    logits, weights, experts = output[:3]
    if name.endswith("GemmaTextRouter") or name == "Gemma4TextRouter":
        return Choice(logits.log(), experts, weights / router.per_expert_scale[experts])
    if name == "InklingTopkRouter":  # the shared experts take a part of the whole
        weights = weights / weights.sum(-1, keepdim=True)
    if name == "ZayaRouter":  # a token that skips the experts is sent to expert 0, with weight 0
        experts = experts.masked_fill(weights == 0, logits.shape[-1] - 1)
        weights = torch.where(weights == 0, logits.softmax(-1)[:, -1:], weights)
    return Choice(logits, experts, weights)


@contextmanager
def watching(model, skip="attention"):
    """Gives a list that gets a `Choice` for each router that runs, unless `skip` matches its path or class."""
    choices, last_logits = [], []
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if not ROUTER.search(type(module).__name__) or re.search(skip, f"{name} {type(module).__name__}"):
                continue
            if type(module).__name__ == "DbrxFFN":
                hooks.enter_context(module.router.register_forward_hook(lambda _, __, out: last_logits.append(out)))
                record = module.experts.register_forward_pre_hook(
                    lambda _, args: choices.append(Choice(last_logits.pop(), *args[1:3]))
                )
            else:
                record = module.register_forward_hook(lambda router, _, out: choices.append(read_choice(router, out)))
            hooks.enter_context(record)
        yield choices


def experts_used(model, replay, routing, tokens, on_missing="raise", **inputs):
    """What the experts got and what the routers wanted, both `[samples, tokens, routers, top_k]`."""
    forcing = replay.force(routing, on_missing=on_missing)
    with torch.no_grad(), forcing, replay.capture() as seen, watching(model) as choices:
        model(input_ids=tokens, **inputs)
    used = torch.stack([choice.experts for choice in choices], dim=1)
    return used.view(*seen.ids.shape[:2], *used.shape[1:]).cpu().numpy(), seen.ids[:, :, 1:].cpu().numpy()


def expected_metrics(used, own, forced_fraction):
    """From the forced tokens' `[tokens, routers, top_k]`."""
    shared = (used[..., :, None] == own[..., None, :]).sum(axis=(2, 3))
    loads = np.array([np.bincount(used[:, router].ravel(), minlength=EXPERTS) for router in range(used.shape[1])])
    differs = shared < used.shape[2]
    return {
        "routing/forced_fraction": forced_fraction,
        "routing/router_mismatch": differs.mean(),
        "routing/token_mismatch": differs.any(axis=1).mean(),
        "routing/overlap": shared.mean() / used.shape[2],
        "routing/max_violation": loads.max() / loads.mean() - 1,
    }


def weigh(rule, choice):
    score, _, renormalised = rule.partition(", ")
    weights = SCORES[score](choice.logits.float()).gather(-1, choice.experts)
    return weights / weights.sum(-1, keepdim=True) if renormalised else weights


def follows(rule, scale, choices):
    return all(torch.allclose(choice.weights.float(), scale * weigh(rule, choice), rtol=1e-3) for choice in choices)


def find_rule(choices):
    """The one rule that explains these choices, and the constant factor that goes with it."""
    rules = [*SCORES, *(f"{score}, renormalised" for score in SCORES)]
    scales = {rule: (choices[0].weights / weigh(rule, choices[0])).median().item() for rule in rules}
    (found,) = [(rule, scale) for rule, scale in scales.items() if follows(rule, scale, choices)]
    return found
