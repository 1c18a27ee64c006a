"""The loss mask, the logprobs and the extra values of a conversation."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from routed_experts import RoutedExperts, Sample, Trajectory
from wire import SMALL, rows


def reply(prompt, completion, logprob=-1.0, start=0, has_routing=True, **extra):
    tokens = [*prompt, *completion]
    routing = RoutedExperts.from_numpy(rows(len(tokens) - 1)[start:], start=start) if has_routing else None
    generated = np.arange(len(tokens)) >= len(prompt)
    return Sample(tokens, routing, generated=generated, logprobs=np.where(generated, logprob, 0), extra=extra)


TOKENS = st.lists(st.integers(0, 1), min_size=1, max_size=3)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 4), TOKENS, TOKENS, st.booleans(), st.booleans())))
def test_a_token_stays_generated_until_it_is_rewritten(steps):
    """Each turn follows the recipe for chat: it forks where its prompt leaves the history."""
    branches = [(Trajectory(), [], [], {})]
    for number, (parent, back, said, completion, has_routing, is_pickled) in enumerate(steps, 1):
        trajectory, tokens, logprobs, extra = branches[parent % len(branches)]
        prompt = tokens[: max(0, len(tokens) - back)] + said
        sequence, at = prompt + completion, trajectory.shared_prefix(prompt)
        kept = next((i for i, (a, b) in enumerate(zip(tokens, sequence, strict=False)) if a != b), len(sequence))
        kept = min(kept, at) if at < len(trajectory) else kept
        logprobs = (logprobs[:kept] + [0] * len(prompt))[: len(prompt)] + [-number] * len(completion)

        branch = trajectory.fork(at=at)
        branch = pickle.loads(pickle.dumps(branch)) if is_pickled else branch
        new = {"turn": number, f"turn {number}": True}
        branch.add(reply(prompt, completion, -number, branch.next_start(prompt), has_routing or number == 1, **new))
        branches.append((branch, sequence, logprobs, extra | new))
    for trajectory, tokens, logprobs, extra in branches[1:]:
        sample = trajectory.sample(on_missing="fill", layout=SMALL)
        assert (sample.token_ids.tolist(), sample.logprobs.tolist(), sample.extra) == (tokens, logprobs, extra)
        assert sample.generated.tolist() == [logprob != 0 for logprob in logprobs]


@pytest.mark.parametrize(("last", "generated"), [(3, [0, 1, 1, 0, 1]), (9, [0, 1, 0, 0, 1])])
def test_a_last_token_that_was_rewritten_was_not_generated(last, generated):
    trajectory = Trajectory()
    trajectory.add(reply([1], [2, 3]))
    trajectory.add(reply([1, 2, last, 4], [5], start=2))
    trajectory.add(reply([1], [2]))
    assert trajectory.sample().generated.tolist() == generated
    assert trajectory.sample(max_seq_len=3).logprobs.tolist() == [-flag for flag in generated[:3]]


def test_a_turn_without_an_array_makes_it_unknown_until_a_fork_drops_that_turn():
    trajectory = Trajectory()
    trajectory.add(reply([1], [2, 3]))
    bare = trajectory.fork()
    bare.add(rows(4), [1, 2, 3, 4, 5])
    trajectory.add(Sample([1, 2, 3, 4, 5], rows(4), generated=[0, 0, 0, 0, 1]))
    trajectory.add(reply([1, 2, 3, 4, 5], [6]))
    for same in (trajectory, pickle.loads(pickle.dumps(trajectory))):
        assert (same.sample().generated.tolist(), same.sample().logprobs) == ([0, 1, 1, 0, 1, 1], None)
        assert same.fork(at=4).sample().logprobs is None
        assert same.fork(at=3).sample().logprobs.tolist() == [0, -1, -1]
    assert (bare.sample().generated, bare.sample().logprobs) == (None, None)
