"""Samples, and how trainers lay out their tokens. Megatron makes the cuts, and nothing here uses `shard`."""

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.utils import get_batch_on_this_cp_rank

from routed_experts import RoutedExperts, Sample

PAD = 0


def round_up(count, multiple):
    return -(-count // multiple) * multiple


def make_samples(lengths, layout, seed=0):
    """Samples in which no token id occurs twice, and a table of each token's experts: -1 where it has none."""
    random = np.random.default_rng(seed)
    scores = random.random((1 + sum(lengths), layout.layers, layout.num_experts))
    experts = scores.argsort()[..., : layout.top_k]
    experts[:, list(layout.dense_layers)] = 0
    tokens = np.split(np.arange(1, len(experts)), np.cumsum(lengths)[:-1])
    samples = [Sample(ids, RoutedExperts.from_numpy(experts[ids[:-1]])) for ids in tokens]
    experts[[PAD, *(ids[-1] for ids in tokens)]] = -1
    return samples, experts


def padded(sample, length):
    return torch.tensor([[*sample.token_ids.tolist(), *[PAD] * (length - len(sample))]])


def cut(tokens):
    return get_batch_on_this_cp_rank({"tokens": tokens})["tokens"]


def packed_with_long_tail(samples, align, total=None):
    """As verl and NeMo-RL do: the last sample is padded further to reach the total, and then each sample is cut."""
    lengths = [round_up(len(sample), align) for sample in samples]
    lengths[-1] += 0 if total is None else total - sum(lengths)
    return torch.cat([cut(padded(sample, length)) for sample, length in zip(samples, lengths, strict=True)], dim=1)


def packed_then_padded(samples, align, multiple):
    """As slime does: each sample is cut, and then each rank pads its own tokens."""
    tokens = packed_with_long_tail(samples, align)
    local_multiple = multiple // parallel_state.get_context_parallel_world_size()
    return torch.nn.functional.pad(tokens, (0, -tokens.shape[1] % local_multiple), value=PAD)


def padded_rows(samples, width):
    return cut(torch.cat([padded(sample, width) for sample in samples]))
