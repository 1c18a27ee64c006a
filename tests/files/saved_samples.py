"""Samples of every kind that a file must keep. tests/data/stored/parquet-1/samples.parquet holds these."""

import numpy as np

from routed_experts import RoutedExperts, Sample
from wire import DATA

FIXTURE = DATA / "stored" / "parquet-1" / "samples.parquet"
GRANITE_IDS = np.load(DATA / "routing" / "granite.npy")
GRANITE_TOKENS = np.load(DATA / "routing" / "granite_token_ids.npy")


def sample(ids, tokens, **geometry):
    return Sample(GRANITE_TOKENS[:tokens], RoutedExperts.from_numpy(np.array(ids), **geometry))


def every_kind():
    """Each sample, with the type that its ids must be stored as."""
    with_filler = np.concatenate([GRANITE_IDS[:11], np.zeros_like(GRANITE_IDS[:1])])
    return [
        (sample(with_filler, 12, padding=1), "uint8"),
        (Sample(GRANITE_TOKENS[:3], None), None),
        (sample(GRANITE_IDS[5:9], 10, start=5, dtype="uint8"), "uint8"),
        (sample([[[255, 0]], [[1, 2]]], 2), "uint8"),
        (sample([[[-1, -1]], [[127, 2]]], 3), "int8"),
        (sample([[[-1, -1]], [[128, 2]]], 3), "int16"),
        (sample([[[256], [32767], [0]]], 2), "int16"),
        (sample(GRANITE_IDS[:0], 8, start=7), "uint8"),
        (Sample([], None), None),
        (Sample([2**31 - 1, 0], None), None),
    ]


SAMPLES = [sample for sample, _ in every_kind()]
