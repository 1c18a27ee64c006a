"""Seeded random episodes, against a model that remembers every prefix."""

import itertools
import pickle
import random
import zlib

import numpy as np
import pytest

import routed_experts as rx
from routed_experts import RoutedExperts, Sample, Trajectory
from samples import assert_same_samples

LAYOUT = rx.MoeLayout(1, 2, 256)
FILL = {"on_missing": "fill"}


def prefixes(tokens):
    return [tuple(tokens[: end + 1]) for end in range(len(tokens))]


def row_of(prefix):
    """As in a real model, a row depends on every token up to its own."""
    digest = zlib.crc32(repr(prefix).encode())
    return [[digest % 128, 128 + digest // 128 % 128]]


def begins_with(tokens, prefix):
    return tuple(tokens[: len(prefix)]) == tuple(prefix)


class Episode:
    """A client that does at random what real ones do, and what it must find afterwards."""

    def __init__(self, seed):
        self.random, self.fresh = random.Random(seed), itertools.count(1)
        self.trajectory = Trajectory(LAYOUT, overlap=self.random.choice(["first", "last"]))
        self.turns, self.branches, self.latest = [], [], []
        self.has_row, self.sampled, self.last_tokens = set(), [], set()

    def new_tokens(self, least, most):
        return list(itertools.islice(self.fresh, self.random.randint(least, most)))

    def request(self):
        """A prompt, and the tokens that its completion begins with."""
        kind = self.random.choice(["extend", "extend", "rewrite", "last token", "return", "resume", "cut", "retry"])
        if not self.turns:
            return self.new_tokens(1, 4), []
        earlier, prompt_len, _ = self.random.choice(self.turns)
        if kind == "retry":
            return earlier[:prompt_len], earlier[prompt_len:-1][: self.random.randint(0, 2)]
        kept = {
            "rewrite": self.latest[: self.random.randrange(len(self.latest))],
            "last token": self.latest[:-1],
            "return": earlier,
            "cut": self.latest[: self.random.randint(1, len(self.latest))],
        }.get(kind, self.latest)
        return kept + ([] if kind in ("resume", "cut") else self.new_tokens(1, 3)), []

    def step(self):
        prompt, completion = self.request()
        is_aborted = self.random.random() < 0.2
        completion += self.new_tokens(0 if is_aborted and not completion else 1, 4)
        tokens, number = prompt + completion, len(self.turns)
        start = self.trajectory.next_start(prompt)
        assert start == min(sum(prefix in self.has_row for prefix in prefixes(prompt)), len(prompt) - 1)

        start = self.random.choice([start, start, self.random.randint(0, start)])
        rows = np.array([row_of(prefix) for prefix in prefixes(tokens)[start:-1]], int).reshape(-1, 1, 2)
        generated = np.arange(len(tokens)) >= len(prompt)
        has_logprobs = self.random.random() < 0.8 and bool(completion)
        logprobs = np.where(generated, -number - np.arange(len(tokens)) / 256, 0)
        extra = {"turn": number, f"turn {number}": True}
        routing = None if is_aborted else RoutedExperts.from_numpy(rows, start=start)
        turn = Sample(tokens, routing, generated=generated, logprobs=logprobs if has_logprobs else None, extra=extra)
        self.trajectory.add(turn)
        if self.random.random() < 0.1:
            self.trajectory.add(turn)
        if self.random.random() < 0.2:
            self.trajectory = pickle.loads(pickle.dumps(self.trajectory))

        self.turns.append((tokens, len(prompt), extra))
        self.has_row |= set() if is_aborted else set(prefixes(tokens)[:-1])
        self.last_tokens.add(tuple(tokens))
        for position in range(len(prompt), len(tokens)):
            self.sampled.append((tuple(tokens[: position + 1]), logprobs[position] if has_logprobs else 1.0))
        self.follow(tokens)

    def follow(self, tokens):
        if begins_with(self.latest, tokens):
            return
        for index, branch in enumerate(self.branches):
            if begins_with(branch, tokens) or begins_with(tokens, branch):
                self.branches[index] = self.latest = max(branch, tokens, key=len)
                return
        self.branches.append(tokens)
        self.latest = tokens

    def check_rows_and_extra(self, sample):
        tokens = sample.token_ids.tolist()
        rows = [row_of(prefix) if prefix in self.has_row else [[-1, -1]] for prefix in prefixes(tokens)[:-1]]
        assert np.asarray(sample.routing)[:-1].tolist() == rows
        extras = [extra for turn, _, extra in self.turns if begins_with(tokens, turn)]
        assert sample.extra == {name: value for extra in extras for name, value in extra.items()}

    def check(self):
        samples = self.trajectory.samples(**FILL)
        order = [self.branches.index(sample.token_ids.tolist()) for sample in samples]
        assert order == sorted(set(order))
        assert len(self.branches) == 1 or all(sample.generated.any() for sample in samples)
        assert sorted(pair for sample in samples for pair in trained(sample)) == sorted(self.sampled)
        for sample in samples:
            self.check_rows_and_extra(sample)

        assert self.trajectory.token_ids.tolist() == self.latest
        held = {prefix for prefix, _ in self.sampled if begins_with(self.latest, prefix)}
        if lost := {prefix for prefix, _ in self.sampled} - held - self.last_tokens:
            with pytest.raises(rx.AlignmentError, match=r"samples\(\)") as caught:
                self.trajectory.sample(**FILL)
            assert caught.value.position == min(map(len, lost)) - 1
        else:
            assert_same_samples([self.trajectory.sample(**FILL)], self.trajectory.fork().samples(**FILL))
        (whole,) = self.trajectory.fork().samples(**FILL)
        assert {prefix for prefix, _ in trained(whole)} == held
        self.check_rows_and_extra(whole)


def trained(sample):
    """Each generated token with all before it, and its logprob, or 1 if that is unknown."""
    logprobs = np.ones(len(sample)) if sample.logprobs is None else np.nan_to_num(sample.logprobs, nan=1)
    assert sample.logprobs is None or not logprobs[~sample.generated].any()
    tokens = sample.token_ids.tolist()
    return [(tuple(tokens[: position + 1]), logprobs[position]) for position in np.flatnonzero(sample.generated)]


@pytest.mark.parametrize("seed", range(60))
def test_each_sampled_token_is_trained_once_on_its_rows_and_logprob(seed):
    episode = Episode(seed)
    for _ in range(12):
        episode.step()
        episode.check()
