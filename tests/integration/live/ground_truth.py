"""What the server's model really did, and checks of samples and of a trainer against it."""

import json
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import torch
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts, Qwen3MoeTopKRouter


@dataclass
class Generation:
    """One completion, with its prompt."""

    inputs: list[int] = field(default_factory=list)  # every token but the last, which the model never ran
    experts: list = field(default_factory=list)  # [inputs, layers, top_k]
    sampled: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def token_ids(self):
        return self.inputs + self.sampled[-1:]


class GroundTruth:
    """Reads what the worker has recorded of the requests that began after this object was made."""

    def __init__(self, path):
        path.touch()
        self.path, self.offset = path, path.stat().st_size

    def generations(self):
        by_request = {}
        # What follows the last newline is empty, or a line that is still being written.
        for line in self.path.read_bytes()[self.offset :].split(b"\n")[:-1]:
            record = json.loads(line)
            if record["is_first"]:
                by_request[record["request"]] = Generation()
            # An earlier test's request may still have been running.
            if generation := by_request.get(record["request"]):
                generation.inputs += record["inputs"]
                generation.experts += record["experts"]
                generation.sampled.append(record["token"])
                generation.logprobs.append(record["logprob"])
        return list(by_request.values())

    def assert_right(self, samples, start=0):
        """Each sample has the routers' experts from `start` on, and the logprob of each generated token."""
        assert samples
        generations = self.generations()
        logprob_after = {prefix: logprob for each in generations for prefix, logprob in sampled_tokens(each)}
        for sample in samples:
            tokens = sample.token_ids.tolist()
            # The engine may have run past a stop string before it was told of it.
            source = next(each for each in generations if each.token_ids[: len(tokens)] == tokens)
            assert (sample.routing.start, sample.routing.padding) == (start, 1)
            assert np.asarray(sample.routing)[:-1].tolist() == source.experts[start : len(tokens) - 1]
            expected = [logprob_after[prefix] for prefix in generated_prefixes(sample)]
            assert expected
            np.testing.assert_allclose(sample.logprobs[sample.generated], expected, atol=1e-4)

    def assert_each_sampled_token_is_trained_once(self, samples):
        sampled = Counter(prefix for each in self.generations() for prefix, _ in sampled_tokens(each))
        assert Counter(prefix for sample in samples for prefix in generated_prefixes(sample)) == sampled


def sampled_tokens(generation):
    """For each sampled token: all the tokens up to and including it, and its logprob."""
    tokens = tuple(generation.token_ids)
    first_end = len(tokens) - len(generation.sampled) + 1
    return [(tokens[:end], logprob) for end, logprob in enumerate(generation.logprobs, first_end)]


def generated_prefixes(sample):
    tokens = tuple(sample.token_ids.tolist())
    return [tokens[: position + 1] for position in np.flatnonzero(sample.generated)]


class TrainerSpy:
    """A hook for all modules. It notes which experts were run in each forward pass that has gradients."""

    def __init__(self):
        self.passes = []  # for each: its flat token ids, and the experts that each MoE layer ran
        self.overridden = 0  # how often a router would have chosen other experts than were run

    def __call__(self, module, inputs, outputs):
        if not torch.is_grad_enabled():
            return
        if isinstance(module, torch.nn.Embedding):
            self.passes.append((inputs[0].flatten().numpy(), {}))
        elif isinstance(module, Qwen3MoeTopKRouter):
            self.own_choice = np.sort(np.argsort(outputs[0].detach().float().numpy())[:, -module.top_k :])
        elif isinstance(module, Qwen3MoeExperts):
            experts = np.sort(inputs[1].numpy())
            self.passes[-1][1].setdefault(module, experts)  # a checkpoint's recompute comes second
            self.overridden += int((experts != self.own_choice).any(axis=1).sum())

    def assert_replayed(self, generations):
        """Some pass ran each generation's tokens through the very experts that the server used."""
        assert generations
        for generation in generations:
            expected = np.sort(generation.experts)[:, 1:]  # without the dense layer
            assert any(np.array_equal(experts, expected) for experts in self._experts_for(generation.inputs))

    def _experts_for(self, inputs):
        for tokens, layers in self.passes:
            for start in np.flatnonzero(tokens == inputs[0]):
                span = slice(start, start + len(inputs))
                if tokens[span].tolist() == inputs:
                    yield np.stack([experts[span] for experts in layers.values()], axis=1)
