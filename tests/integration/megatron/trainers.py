"""Samples, and the model's arguments as each trainer shapes them. Megatron cuts the tokens, not the library."""

import inspect
from itertools import accumulate

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.utils import get_batch_on_this_cp_rank
from torch.nn.functional import pad

from routed_experts import Sample

VOCABULARY = 512


def make_samples(lengths, layout, seed=0):
    """Samples in which no token occurs twice, and a table of each token's experts: -1 where it has no row.

    Token 0 is padding. Every seventh token's row is missing, as zeros or as -1. Hash layers are zeros, as from SGLang.
    """
    table = np.random.default_rng(seed).random((VOCABULARY, layout.layers, layout.num_experts))
    table = table.argsort()[..., : layout.top_k]
    table[:, [*layout.dense_layers, *layout.hash_layers]] = 0
    table[::14], table[7::14] = 0, -1
    sequences = np.split(np.arange(1, 1 + sum(lengths)), np.cumsum(lengths)[:-1])
    samples = [Sample(tokens, table[tokens[:-1]], on_missing="fill") for tokens in sequences]
    table[::7] = table[[tokens[-1] for tokens in sequences]] = -1
    return samples, table


def round_up(count, multiple):
    return -(-count // multiple) * multiple


def sizes():
    """The sizes of TP and CP, and the number of chunks that a zigzag cuts a sample into."""
    cp = parallel_state.get_context_parallel_world_size()
    return parallel_state.get_tensor_model_parallel_world_size(), cp, 2 * cp if cp > 1 else 1


def padded(sample, length):
    return pad(torch.tensor([sample.token_ids.tolist()]), (0, length - len(sample)))


def zigzag(tokens):
    newer = "dynamic_cp" in inspect.signature(get_batch_on_this_cp_rank).parameters
    options = {"dynamic_cp": False, "cp_group": parallel_state.get_context_parallel_group()} if newer else {}
    return get_batch_on_this_cp_rank({"tokens": tokens}, **options)["tokens"]


def arguments(input_ids, lengths=None, padded_lengths=None):
    def bounds(counts):
        return counts and torch.tensor([0, *accumulate(counts)], dtype=torch.int32)

    packing = lengths and PackedSeqParams("thd", bounds(lengths), bounds(lengths), *[bounds(padded_lengths)] * 2)
    return {"input_ids": input_ids, "position_ids": None, "attention_mask": None, "packed_seq_params": packing}


def packed(samples, align, total=None):
    """Each sample is padded and then cut. The last is padded further to reach a total."""
    lengths = [round_up(len(sample), align) for sample in samples]
    lengths[-1] += 0 if total is None else total - sum(lengths)
    return torch.cat([zigzag(padded(*pair)) for pair in zip(samples, lengths, strict=True)], dim=1), lengths


def verl(samples, is_first_stage):
    tp, _, chunks = sizes()
    tokens, lengths = packed(samples, tp * chunks)
    jagged = torch.nested.as_nested_tensor([padded(sample, len(sample))[0] for sample in samples], layout=torch.jagged)
    return arguments(tokens if is_first_stage else jagged, lengths, lengths)


def skyrl(samples, is_first_stage):
    """Its uncut lines have padding on both sides: before the prompt and after the response."""
    tp, _, chunks = sizes()
    tokens, lengths = packed(samples, tp * chunks)
    width = max(map(len, samples)) + len(samples)
    lines = torch.cat([padded(sample, width).roll(index) for index, sample in enumerate(samples)])
    return arguments(tokens if is_first_stage else lines, lengths, lengths)


def nemo_rl(samples, is_first_stage):
    """Under pipeline parallelism, every micro-batch has one total."""
    tp, _, chunks = sizes()
    tokens, lengths = packed(samples, tp * chunks, total=round_up(64, tp * chunks) * len(samples))
    return arguments(tokens, [len(sample) for sample in samples], lengths)


def slime(samples, is_first_stage):
    """Each rank pads its own tokens, and that padding is one more sequence."""
    tp, cp, chunks = sizes()
    tokens, lengths = packed(samples, chunks)
    tail = -tokens.shape[1] % (4 * tp)
    return arguments(pad(tokens, (0, tail)), lengths + [tail * cp] * (tail > 0))


def slime_all_gather(samples, is_first_stage):
    """The samples are joined without padding, and cut into equal blocks."""
    tp, cp, _ = sizes()
    tokens = torch.cat([padded(sample, len(sample)) for sample in samples], dim=1)
    tail = -tokens.shape[1] % (4 * tp * cp)
    mine = pad(tokens, (0, tail)).chunk(cp, dim=1)[parallel_state.get_context_parallel_rank()]
    return arguments(mine, [len(sample) for sample in samples] + [tail] * (tail > 0))


def padded_lines(samples, is_first_stage):
    """As Megatron's own trainer does, which gives later stages no tokens."""
    tp, _, chunks = sizes()
    width = round_up(32, tp * chunks)
    return arguments(zigzag(torch.cat([padded(sample, width) for sample in samples])) if is_first_stage else None)


ALL = [verl, skyrl, nemo_rl, slime, slime_all_gather, padded_lines]
