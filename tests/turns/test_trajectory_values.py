"""The loss mask, the logprobs and the extra values of a conversation."""

import pickle

import numpy as np
import pytest
from episodes import holding, reply
from hypothesis import given
from hypothesis import strategies as st

import routed_experts as rx
from routed_experts import Sample, Trajectory
from wire import SMALL, rows

TOKENS = st.lists(st.integers(0, 1), min_size=1, max_size=3)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 4), TOKENS, TOKENS, st.booleans(), st.booleans())))
def test_a_token_stays_generated_until_it_is_rewritten(steps):
    """Each turn forks where its prompt leaves the history."""
    branches = [(Trajectory(), [], [], [])]
    for number, (parent, back, said, completion, has_routing, is_pickled) in enumerate(steps, 1):
        trajectory, tokens, logprobs, turns = branches[parent % len(branches)]
        prompt = tokens[: max(0, len(tokens) - back)] + said
        sequence, at = prompt + completion, trajectory.shared_prefix(prompt)
        kept = next((i for i, (a, b) in enumerate(zip(tokens, sequence, strict=False)) if a != b), len(sequence))
        kept = min(kept, at) if at < len(trajectory) else kept
        logprobs = (logprobs[:kept] + [0] * len(prompt))[: len(prompt)] + [-number] * len(completion)

        branch = trajectory.fork(at=at)
        branch = pickle.loads(pickle.dumps(branch)) if is_pickled else branch
        new = {"turn": number, f"turn {number}": True}
        branch.add(reply(prompt, completion, -number, branch.next_start(prompt), has_routing or number == 1, **new))
        turns = [(length, extra) for length, extra in turns if length <= kept] + [(len(sequence), new)]
        branches.append((branch, sequence, logprobs, turns))
    for trajectory, tokens, logprobs, turns in branches[1:]:
        extra = {name: value for _, values in turns for name, value in values.items()}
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


def test_a_turn_without_a_mask_makes_it_unknown_until_a_fork_drops_that_turn():
    trajectory = holding(reply([1], [2, 3]))
    trajectory.add(rows(4), [1, 2, 3, 4, 5])
    for same in (trajectory, pickle.loads(pickle.dumps(trajectory))):
        assert same.sample().generated is None
        np.testing.assert_array_equal(same.sample().logprobs, [0, -1, -1, np.nan, np.nan])
        assert same.fork(at=3).sample().generated.tolist() == [0, 1, 1]


def test_rows_that_came_without_tokens_leave_the_mask_unknown():
    trajectory = holding(reply([1], [2, 3]))
    trajectory.add(rows(4))
    trajectory.add(reply([1, 2, 3, 4, 5], [6]))
    assert trajectory.sample().generated is None


def test_logprobs_are_nan_where_unknown_and_none_if_all_are():
    aborted = reply([1, 2, 3, 4], [], None, has_routing=False)
    trajectory = holding(reply([1], [2], None), reply([1, 2], [3]), aborted, reply([1, 2, 3, 4], [5], None))
    np.testing.assert_array_equal(trajectory.sample().logprobs, [0, np.nan, -1, 0, np.nan])
    assert trajectory.fork(at=2).sample().logprobs is None
    assert holding(reply([1], [2, 3]), aborted).sample(on_missing="fill").logprobs.tolist() == [0, -1, -1, 0]


@pytest.mark.parametrize(("later", "kept"), [(0.0, 0.0), (-0.25, -0.25), (None, -0.75), (np.nan, -0.75)])
def test_the_later_logprob_of_a_token_wins_if_it_is_known(later, kept):
    trajectory = holding(reply([1], [2, 3], -0.75))
    before = trajectory.fork()
    trajectory.add(reply([1, 2], [3], later))
    assert trajectory.sample().logprobs.tolist() == [0, -0.75, kept]
    assert before.sample().logprobs.tolist() == [0, -0.75, -0.75]


def test_a_fork_has_the_extra_of_the_turns_that_it_holds_whole():
    trajectory = holding(reply([1], [2, 3], reward=1, task="a"), reply([1, 2, 3, 4], [5, 6], reward=9))
    extras = [trajectory.fork(at).sample().extra for at in (2, 3, 5, None)]
    assert extras == [{}, {"reward": 1, "task": "a"}, {"reward": 1, "task": "a"}, {"reward": 9, "task": "a"}]


def test_a_batch_has_nan_for_a_sample_without_logprobs():
    known, unknown, prompt_only = reply([1], [2, 3]), reply([1, 2], [3], None), reply([1, 2], [])
    batch = rx.stack([known, unknown, Sample([1, 2], rows(1))], layout=SMALL)
    np.testing.assert_array_equal(batch.logprobs, [[0, -1, -1], [0, 0, np.nan], [np.nan, np.nan, 0]])
    assert rx.pack([unknown, prompt_only], layout=SMALL).logprobs is None
