"""Samples and shardings for the tests of `shard`."""

from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from routed_experts import MoeLayout, RoutedExperts, Sample, Sharding
from wire import rows

DENSE_FIRST = MoeLayout(4, 2, 8, [0])
PADDING = (-1, -1)


def make_samples(lengths, layout=DENSE_FIRST):
    """Token ids are 1000 * sample + position."""
    return [
        Sample(1000 * index + np.arange(length), RoutedExperts.from_numpy(rows(max(length - 1, 0), layout, index)))
        for index, length in enumerate(lengths)
    ]


def origins(shard):
    return list(zip(shard.sample.tolist(), shard.position.tolist(), strict=True))


@st.composite
def worlds(draw):
    """Lengths, the sharding of rank 0, and a `pad_to_multiple`, for which every size divides."""
    lengths, cp, sp = draw(st.lists(st.integers(0, 30), max_size=4)), draw(st.integers(1, 3)), draw(st.integers(1, 3))
    split, tail = draw(st.sampled_from(["zigzag", "contiguous"])), draw(st.sampled_from(["last", "own"]))
    chunks = 2 * cp if split == "zigzag" and cp > 1 else 1
    if draw(st.booleans()):
        width = max(lengths, default=0) + draw(st.integers(0, 3))
        return lengths, Sharding((0, cp), (0, sp), split, width=width + -width % (2 * cp * sp)), 1
    multiple = (cp if tail == "own" else 2 * cp) * sp * draw(st.integers(1, 3))
    return lengths, Sharding((0, cp), (0, sp), split, chunks * draw(st.integers(1, 3)), tail), multiple


def all_ranks(sharding):
    (_, cp), (_, sp) = sharding.cp, sharding.sp
    return [replace(sharding, cp=(c, cp), sp=(t, sp)) for c in range(cp) for t in range(sp)]
