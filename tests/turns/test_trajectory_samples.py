"""A trajectory with `Sample`s and token ids, and its forks."""

import copy
import pickle

import numpy as np
import pytest
from episodes import holding
from hypothesis import given
from hypothesis import strategies as st

import routed_experts as rx
from routed_experts import RoutedExperts, Sample, Trajectory
from wire import SMALL, assert_rows, prime, rows, vllm, with_filler

R = rows(100)


def turn(start, tokens, ids=R):
    """A reply for the tokens 0, 1, 2..., with routing from `start` on."""
    return Sample(range(tokens), RoutedExperts.from_numpy(with_filler(ids[start : tokens - 1]), start=start, padding=1))


def facts(caught):
    error = pickle.loads(pickle.dumps(caught.value))
    return error.field, error.expected, error.got, error.position


def test_samples_go_in_and_one_comes_out():
    trajectory = holding(turn(0, 5), turn(4, 9), turn(8, 20))
    for same in (trajectory, trajectory.fork(), copy.deepcopy(trajectory), pickle.loads(pickle.dumps(trajectory))):
        assert same.sample() == turn(0, 20)
    assert trajectory.token_ids.tolist() == list(range(20))
    assert (trajectory.token_ids.dtype, trajectory.token_ids.flags.writeable) == (np.int32, False)
    assert trajectory.sample(max_seq_len=7) == turn(0, 20)[:7]
    assert trajectory.sample(max_seq_len=50) == turn(0, 20)
    assert_rows(trajectory.sample(pad=None).routing, R[:19])
    assert trajectory.fork(at=6).sample() == turn(0, 20)[:6]


def test_the_last_token_may_change_because_it_has_no_row():
    trajectory, tokens = holding(turn(0, 5)), [0, 1, 2, 3, 99, 5]
    assert (trajectory.next_start(tokens), trajectory.shared_prefix(range(9))) == (4, 4)
    trajectory.add(Sample(tokens, turn(4, 6).routing))
    assert trajectory.token_ids.tolist() == tokens


def test_an_earlier_turn_again_loses_nothing():
    assert holding(turn(0, 5), turn(4, 9), turn(0, 5), turn(0, 8)).sample() == turn(0, 9)


def test_a_sample_without_routing_adds_its_tokens():
    aborted = Sample(range(9), None)
    assert holding(aborted).sample() == aborted
    trajectory = holding(turn(0, 5), aborted)
    with pytest.raises(rx.AlignmentError, match="4 are held"):
        trajectory.sample()
    assert np.all(np.asarray(trajectory.sample(on_missing="fill").routing)[4:8] == -1)
    trajectory.add(turn(trajectory.next_start(range(10)), 12))
    assert trajectory.sample() == turn(0, 12)
    with pytest.raises(rx.MissingRoutingError):
        Trajectory(SMALL).sample()


def test_rows_without_tokens_give_no_sample_until_tokens_follow():
    trajectory = holding(turn(0, 5), turn(4, 6).routing)
    with pytest.raises(rx.AlignmentError, match="without token ids") as caught:
        trajectory.sample()
    assert facts(caught) == ("token_ids", 5, 4, 4)
    trajectory.add(turn(5, 12))
    assert trajectory.sample() == turn(0, 12)


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (lambda t: t.add(Sample([0, 1, 77, 3, 4, 5], turn(4, 6).routing)), ("routing", 2, 4, 2)),
        (lambda t: t.next_start(3), ("prompt", 4, 3, None)),
        (lambda t: t.add(turn(6, 9)), ("routing", 4, 6, 4)),
        (lambda t: t.add(turn(4, 9).routing, range(12)), ("token_ids", 9, 12, None)),
        (lambda t: t.add(turn(4, 9), range(8)), ("token_ids", None, None, 8)),
        (lambda t: t.add(turn(4, 9), start=3), ("start", 4, 3, None)),
        (lambda t: t.fork(at=5), ("at", 4, 5, None)),
    ],
)
def test_errors_carry_their_facts_and_change_nothing(use, expected):
    trajectory = holding(turn(0, 5))
    with pytest.raises(rx.AlignmentError) as caught:
        use(trajectory)
    assert facts(caught) == expected
    assert trajectory.sample() == turn(0, 5)


@pytest.mark.parametrize("overlap", ["first", "last"])
@pytest.mark.parametrize("held", [[], [turn(0, 54)]])
@pytest.mark.parametrize("form", [vllm, np.asarray, np.ndarray.tolist, lambda ids: {**prime(ids), "start": None}])
def test_a_delta_that_states_no_start_is_not_placed_at_0(overlap, held, form):
    trajectory = holding(*held, overlap=overlap)
    with pytest.raises(rx.AlignmentError, match="start=") as caught:
        trajectory.add(form(R[53:67]), range(68))
    assert facts(caught) == ("routing", 67, 14, None)
    trajectory.add(form(R[:53]), range(54))
    trajectory.add(form(R[53:67]), range(68), start=53)
    assert (trajectory.sample(), trajectory.changed_rows) == (turn(0, 68), 0)


@pytest.mark.parametrize("form", [RoutedExperts.from_numpy, lambda ids: RoutedExperts.from_numpy(ids).model_dump()])
def test_routing_that_states_its_start_may_be_cut_short(form):
    trajectory = Trajectory()
    trajectory.add(form(R[:14]), range(68))
    assert_rows(trajectory.finish(14), R[:14])


@pytest.mark.parametrize("overlap", ["first", "last"])
@pytest.mark.parametrize("zeros_first", [True, False])
def test_real_rows_beat_all_zero_rows(overlap, zeros_first):
    turns = [turn(0, 30, np.zeros_like(R)), turn(0, 30)]
    trajectory = holding(*(turns if zeros_first else turns[::-1]), overlap=overlap)
    assert (trajectory.sample(), trajectory.changed_rows) == (turn(0, 30), 0)


def test_filler_that_lost_its_mark_is_requested_again():
    trajectory = Trajectory()
    trajectory.add(np.asarray(turn(0, 5).routing), range(5))
    assert trajectory.next_start(range(7)) == 4
    trajectory.add(turn(4, 9))
    assert trajectory.sample() == turn(0, 9)


def test_the_callers_token_array_is_not_kept():
    tokens, trajectory = np.arange(5), Trajectory()
    trajectory.add(turn(0, 5).routing, tokens)
    tokens[:] = 7
    assert trajectory.sample() == turn(0, 5)


@pytest.mark.parametrize("form", [list, np.array])
@pytest.mark.parametrize("token", [-6, 2**31, 2**32 + 2])
@pytest.mark.parametrize("position", [2, 5])
def test_add_refuses_what_is_no_token_id(form, token, position):
    trajectory, tokens = holding(turn(0, 5)), list(range(7))
    tokens[position] = token
    with pytest.raises(rx.FormatError, match=f"position {position}"):
        trajectory.add(R[:6], form(tokens))
    assert trajectory.samples() == [turn(0, 5)]


@pytest.mark.parametrize("overlap", ["first", "last"])
def test_a_whole_reply_over_many_small_turns(overlap):
    trajectory, other = holding(*(turn(start, start + 2) for start in range(60)), overlap=overlap), rows(100, seed=1)
    before = trajectory.fork()
    trajectory.add(turn(5, 70, other))
    kept = 60 if overlap == "first" else 5
    assert trajectory.sample() == turn(0, 70, np.concatenate([R[:kept], other[kept:]]))
    assert before.sample() == turn(0, 61)


def test_a_long_trajectory_forks_anywhere_and_is_freed():
    ids, trajectory = rows(3_000), Trajectory()
    routing = RoutedExperts.from_numpy(ids)
    for start in range(0, 3_000, 2):
        trajectory.add(routing[start : start + 2])
    for at in [*range(40), 1_023, 2_046, 2_999, 3_000]:
        assert_rows(trajectory.fork(at).finish(at), ids[:at])
    assert_rows(pickle.loads(pickle.dumps(trajectory)).finish(3_000), ids)


DTYPES = ["int64", "int32", "uint16", "uint64", ">i4"]


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 12), st.integers(1, 9), st.sampled_from(DTYPES))))
def test_a_tree_of_forks_matches_plain_lists(steps):
    branches = [(Trajectory(), [], R[:0])]
    for seed, (parent, back, count, dtype) in enumerate(steps):
        trajectory, tokens, ids = branches[-1 - parent % min(3, len(branches))]
        at = max(0, len(ids) - back)
        tokens, added = tokens[:at] + [seed] * (count + 1), rows(count, seed=seed)
        assert trajectory.shared_prefix(np.array(tokens, dtype)) == at
        branch = trajectory.fork(at)
        branch.add(RoutedExperts.from_numpy(added, start=at), np.repeat(np.array(tokens, dtype), 2)[::2])
        branches.append((branch, tokens, np.concatenate([ids[:at], added])))
    for trajectory, tokens, ids in branches[1:]:
        assert trajectory.sample(pad=None) == Sample(tokens, RoutedExperts.from_numpy(ids))
