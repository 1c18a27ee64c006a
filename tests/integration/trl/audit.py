"""Records which experts really ran for each token, with torch's hooks alone. It does not use routed_experts."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import torch
from accelerate.utils import gather_object


@dataclass
class Pass:
    kind: str  # "probe", "generate", "policy" or "reference"
    training: bool
    with_grad: bool
    input_ids: torch.Tensor
    mask: torch.Tensor
    used: list = field(default_factory=list)  # for each layer, the experts that ran
    own: list = field(default_factory=list)  # and those with the router's highest scores
    recomputed: dict = field(default_factory=dict)

    def rows(self, choices):
        return torch.stack(choices, dim=1).unflatten(0, self.input_ids.shape).sort().values.numpy()


def layers_of(model):
    return getattr(model.model, "language_model", model.model).layers


class Audit:
    """Watches a trainer's models. `sampled` lists the tokens and the routing of all that was generated."""

    def __init__(self, trainer, sampled):
        self.passes, self.sampled = [], sampled
        self._inside = self._generating = False
        policy = trainer.model.get_base_model() if hasattr(trainer.model, "peft_config") else trainer.model
        self._watch(policy, lambda: self._kind_of(policy))
        if trainer.ref_model is not None:
            self._watch(trainer.ref_model, lambda: "reference")
        self._watch_generate(policy)

    def _kind_of(self, policy):
        projection = layers_of(policy)[0].self_attn.q_proj
        adapters = getattr(projection, "active_adapters", ["default"])
        if getattr(projection, "disable_adapters", False) or adapters != ["default"]:
            return "reference"
        return "generate" if self._generating else "policy"

    def _watch(self, model, kind):
        def begin(_, args, kwargs):
            self._inside = True
            ids, mask = kwargs["input_ids"], kwargs.get("attention_mask")
            is_probe = mask is None and not self._generating
            self.passes.append(
                Pass("probe" if is_probe else kind(), model.training, torch.is_grad_enabled(), ids, mask)
            )

        def experts_run(number, gate, hidden, used):
            current = self.passes[-1]
            if not self._inside:
                current.recomputed[number] = used
                return
            current.used.append(used)
            with torch.no_grad():
                scores = torch.nn.functional.linear(hidden, gate.weight).softmax(-1, dtype=torch.float)
                current.own.append(scores.topk(used.shape[-1]).indices)

        model.model.register_forward_pre_hook(begin, with_kwargs=True)
        model.model.register_forward_hook(lambda *_: setattr(self, "_inside", False))
        for number, layer in enumerate(layers_of(model)):
            gate = layer.mlp.gate
            layer.mlp.experts.register_forward_pre_hook(lambda _, a, n=number, g=gate: experts_run(n, g, *a[:2]))
            # Noise makes generate route unlike the later passes, as other kernels would on a GPU.
            gate.register_forward_pre_hook(lambda _, a: torch.randn_like(a[0]) if self._generating else None)

    def _watch_generate(self, model):
        generate = model.generate

        def recorded(**inputs):
            first, self._generating = len(self.passes), True
            sequences = generate(**inputs)
            self._generating = False
            prefill, *steps = (one.rows(one.used) for one in self.passes[first:])
            rows = np.concatenate([prefill, *(step[:, -1:] for step in steps)], axis=1)
            width, ends = prefill.shape[1], inputs["generation_config"].eos_token_id
            for line, tokens in enumerate(sequences.tolist()):
                start = width - int(inputs["attention_mask"][line].sum())
                last = next((at for at in range(width, len(tokens)) if np.isin(tokens[at], ends)), len(tokens) - 1)
                self.sampled.append((tokens[start : last + 1], rows[line, start:last]))
            return sequences

        model.generate = recorded

    def of_kind(self, kind):
        return [one for one in self.passes if one.kind == kind]

    def uses(self):
        """Over all ranks: how many of the policy's lines ran on each sampled routing. None counts the other lines."""
        sampled = gather_object(self.sampled)
        found = []
        for one in self.of_kind("policy"):
            for ids, mask, rows in zip(one.input_ids, one.mask.bool(), one.rows(one.used), strict=True):
                found.append(_origin(ids[mask].tolist(), rows[mask.numpy()], sampled))
        return Counter(gather_object(found))

    def recomputes_match(self):
        with_grad = [one for one in self.of_kind("policy") if one.with_grad]
        return bool(with_grad) and all(
            len(one.recomputed) == len(one.used) and all(one.used[n].equal(ids) for n, ids in one.recomputed.items())
            for one in with_grad
        )

    def reference_is_free(self):
        passes = self.of_kind("reference")
        return bool(passes) and all(np.array_equal(one.rows(one.used), one.rows(one.own)) for one in passes)


def _origin(tokens, rows, sampled):
    """The index of the sampled sequence that begins with these tokens, and with these rows in every router."""
    for index, (sampled_tokens, routing) in enumerate(sampled):
        count = min(len(tokens), len(routing))
        if sampled_tokens[: len(tokens)] == tokens and np.array_equal(rows[:count], np.sort(routing[:count])):
            return index
    return None
