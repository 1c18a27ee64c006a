"""Samples of every kind that a file must keep. The Parquet files in tests/data/stored hold these."""

import io
from datetime import date

import numpy as np

from routed_experts import RoutedExperts, Sample, load, save
from wire import DATA

VERSION_1, VERSION_2, FIXTURE = (DATA / "stored" / f"parquet-{version}" / "samples.parquet" for version in (1, 2, 3))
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


def for_training(index, bare):
    """With a mask, logprobs, both or neither, and with keys that only some samples have."""
    generated = np.arange(len(bare)) >= len(bare) // 2
    logprobs = np.where(generated, -np.arange(len(bare)) / 7, 0)
    extra = {"group": index // 2, "reward": [0.25, float("nan"), -1.5][index % 3], "tags": ["a", "é"][: index % 3]}
    extra = {"group": extra["group"]} if index == 3 else extra | {"id": f"00{index}", "ok": index < 5}
    return Sample(
        bare.token_ids,
        bare.routing,
        generated=None if index % 4 >= 2 else generated,
        logprobs=None if index % 2 else logprobs,
        extra=extra,
    )


def described(samples):
    """All that a sample holds, since `==` looks at tokens and routing only. `repr` tells 1 from 1.0, and shows NaN."""
    return [
        (each, *(array is not None and array.tobytes() for array in (each.generated, each.logprobs)), *extra_of(each))
        for each in samples
    ]


def saved_and_loaded(samples):
    save(file := io.BytesIO(), samples)
    return list(load(file))


def extra_of(sample):
    return sorted(map(repr, sample.extra.items()))


BARE_SAMPLES = [sample for sample, _ in every_kind()]
SAMPLES_OF_VERSION_2 = [for_training(index, bare) for index, bare in enumerate(BARE_SAMPLES)]
MESSAGES = [{"role": "user", "content": "é?"}, {"role": "assistant", "content": None, "tool_calls": [{"args": {}}]}]
NEW_IN_VERSION_3 = {
    0: {"messages": MESSAGES, "seed": 2**62 + 1, "advantages": np.array([0.5, np.nan], np.float32)},
    1: {"messages": MESSAGES[:1], "ok": None, "logprobs": "a key that names one of our columns"},
    4: {"seed": 7, "tagged": [b"\xff", (1, 2), {1: date(2026, 1, 2)}, "\ud83d", float("inf"), np.eye(2, dtype="u1")]},
}
SAMPLES = [sample.with_extra(**NEW_IN_VERSION_3.get(n, {})) for n, sample in enumerate(SAMPLES_OF_VERSION_2)]
