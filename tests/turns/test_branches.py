"""Episodes whose history is rewritten."""

import pickle

import numpy as np
import pytest
from episodes import holding, reply

import routed_experts as rx
from routed_experts import Sample, Trajectory
from samples import assert_same_samples
from wire import rows


def summary(samples):
    return [(sample.token_ids.tolist(), sample.logprobs.tolist()) for sample in samples]


def test_dropped_reasoning_is_trained_on_the_branch_that_sampled_it():
    trajectory = holding(reply([1, 2], [30, 31, 4]))
    assert trajectory.next_start([1, 2, 4, 5]) == 2
    trajectory.add(reply([1, 2, 4, 5], [6], -2, start=2))
    first, second = samples = trajectory.samples()
    assert summary(samples) == [([1, 2, 30, 31, 4], [0, 0, -1, -1, -1]), ([1, 2, 4, 5, 6], [0, 0, 0, 0, -2])]
    assert np.shares_memory(np.asarray(first.routing_parts[0]), np.asarray(second.routing_parts[0]))
    assert (len(trajectory), trajectory.shared_prefix([1, 2, 30, 31])) == (4, 2)
    with pytest.raises(rx.AlignmentError, match=r"position 2. Use samples\(\)"):
        trajectory.sample()
    assert_same_samples(trajectory.fork().samples(), [second])


def test_rows_that_do_not_reach_back_to_the_branch_are_refused_and_change_nothing():
    trajectory = holding(reply([1, 2], [30, 31, 4]))
    before = repr(trajectory), trajectory.samples()
    with pytest.raises(rx.AlignmentError, match="from start 2") as caught:
        trajectory.add(reply([1, 2, 4, 5, 6], [7], start=4))
    assert (caught.value.expected, repr(trajectory), trajectory.samples()) == (2, *before)


def test_a_rewritten_last_token_is_in_samples_and_not_in_sample():
    trajectory = holding(reply([1], [2, 3]), reply([1, 2, 9], [4], -2, start=2))
    assert summary(trajectory.samples()) == [([1, 2, 3], [0, -1, -1]), ([1, 2, 9, 4], [0, 0, 0, -2])]
    assert trajectory.sample().logprobs.tolist() == [0, -1, 0, -2]


def test_a_retry_trains_the_tokens_that_it_sampled_again():
    trajectory = holding(reply([1], [2, 3, 4]), reply([1], [2, 5], -2))
    assert summary(trajectory.samples()) == [([1, 2, 3, 4], [0, -1, -1, -1]), ([1, 2, 5], [0, -2, -2])]


@pytest.mark.parametrize(("first", "trained"), [(reply([1], [2, 3]), []), (reply([1, 2, 3], []), [1, 2])])
def test_a_mask_over_the_whole_conversation_trains_nothing_twice(first, trained):
    trajectory = holding(first, reply([1, 2, 3, 4], [5]))
    trajectory.add(Sample([1, 2, 3, 4, 6, 7], rows(5), generated=[0, 1, 1, 0, 0, 1]))
    assert np.flatnonzero(trajectory.samples()[-1].generated).tolist() == [*trained, 5]


def test_a_branch_with_nothing_to_train_is_left_out_unless_it_is_the_only_one():
    aborted = reply([1, 7, 8], [], has_routing=False)
    assert_same_samples(holding(aborted).samples(), [aborted])
    trajectory = holding(reply([1], [2, 3]), aborted, reply([1, 4, 5], [6], start=1))
    assert [len(sample) for sample in trajectory.samples()] == [3, 4]
    assert summary(trajectory.samples(max_seq_len=2)) == [([1, 2], [0, -1])]
    with pytest.raises(rx.MissingRoutingError):
        Trajectory().samples()


def test_an_aborted_turn_takes_its_rows_from_another_branch():
    trajectory = holding(reply([1], [2, 3], has_routing=False), reply([1, 2, 9], [4]))
    assert trajectory.samples(pad=None)[0] == reply([1], [2, 3])


def test_branches_without_masks_are_all_kept():
    turns = [Sample([1, 2, 3], rows(2)), Sample([1, 4, 5], rows(2))]
    assert_same_samples(holding(*turns).samples(pad=None), turns)


def test_a_long_episode_finds_a_difference_anywhere():
    trajectory, tokens = Trajectory(), np.arange(2_201)
    ids = rows(2_200)
    for start in range(0, 2_200, 2):
        trajectory.add(
            ids[start : start + 2], tokens[: start + 3].astype(["int32", "int64"][start % 7 == 0]), start=start
        )
    for position in [0, 1, 63, 64, 65, 66, 2_047, 2_048, 2_049, 2_050, 2_199]:
        for dtype in ("int32", "int64"):
            assert trajectory.next_start(np.where(tokens == position, 9_999, tokens).astype(dtype)) == position
    assert pickle.loads(pickle.dumps(trajectory)).sample(pad=None) == Sample(tokens, ids)
