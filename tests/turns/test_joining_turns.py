import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import routed_experts as rx
from routed_experts import RoutedExperts, Trajectory
from wire import SMALL, assert_rows, chat, one_layer, rows, saved, vllm, with_filler

R = rows(100)


def at(start, ids, padding=0):
    return RoutedExperts.from_numpy(ids, start=start, padding=padding)


def holding(ids, token_ids=None, **settings):
    trajectory = Trajectory(**settings)
    trajectory.add(at(0, ids), token_ids)
    return trajectory


def held(trajectory):
    return trajectory.finish(len(trajectory))


def test_the_next_turn_replaces_the_filler():
    trajectory = Trajectory()
    trajectory.add(rx.from_response(chat(2, 2, vllm(R[:3]))))
    assert trajectory.next_start(5) == 3
    trajectory.add(rx.from_response(chat(5, 2, vllm(R[3:6])), start=3))
    assert_rows(trajectory.finish(7), with_filler(R[:6]), padding=1)


def test_two_real_turns():
    first = rx.from_response(saved("vllm_granite_generate.json"))
    second = rx.from_response(saved("vllm_granite_generate_turn2.json"), start=53)
    trajectory = Trajectory()
    trajectory.add(first)
    assert trajectory.next_start(60) == 53
    trajectory.add(second)
    assert_rows(trajectory.finish(68), np.concatenate([first[:-1], second]), padding=1)


@pytest.mark.parametrize(("overlap", "row"), [("first", [1, 2]), ("last", [1, 7])])
def test_overlap(overlap, row):
    trajectory = holding(one_layer([0, 1], [3, 4], [1, 2]), overlap=overlap)
    trajectory.add(at(0, one_layer([0, 1], [3, 4], [1, 7], [5, 6])))
    assert_rows(held(trajectory), one_layer([0, 1], [3, 4], row, [5, 6]))
    assert trajectory.changed_rows == 1


@given(
    st.lists(
        st.tuples(st.integers(0, 12), st.integers(0, 8), st.integers(0, 3), st.sets(st.integers(0, 7))), max_size=8
    ),
    st.sampled_from(["first", "last"]),
)
def test_matches_a_list_of_rows(turns, overlap):
    trajectory, model, changed = Trajectory(SMALL, overlap=overlap), [], 0
    for back, count, seed, missing in turns:
        start, ids = max(0, len(model) - back), rows(count, seed=seed)
        ids[[row for row in missing if row < count]] = -1
        before, snapshot = trajectory.fork(), list(model)
        trajectory.add(at(start, with_filler(ids), padding=1))
        for position, row in enumerate(ids[:, 0].tolist(), start):
            if position == len(model):
                model.append(row)
            elif row != [-1, -1]:
                is_real = model[position] != [-1, -1]
                changed += is_real and set(row) != set(model[position])
                if overlap == "last" or not is_real:
                    model[position] = row
        assert np.asarray(held(before))[:, 0].tolist() == snapshot
    for copy in (trajectory, pickle.loads(pickle.dumps(trajectory))):
        assert (np.asarray(held(copy))[:, 0].tolist(), copy.changed_rows) == (model, changed)


def test_an_aborted_turn():
    trajectory = holding(R[:3])
    trajectory.add(None)
    assert len(trajectory) == 3
    trajectory.add(at(0, R[:5]))
    assert_rows(held(trajectory), R[:5])


def test_a_decode_worker_sends_junk_for_the_prompt():
    trajectory = holding(R[:3], layout=SMALL)
    trajectory.add(at(0, np.concatenate([np.full((3, 1, 2), 99), R[3:5]])))
    assert_rows(held(trajectory), R[:5])


@pytest.mark.parametrize(
    ("routing", "token_ids", "error", "message"),
    [
        (at(6, R[6:8]), None, rx.AlignmentError, "gap: positions 4 to 5"),
        (at(4, rows(1, rx.MoeLayout(2, 2, 8))), None, rx.AlignmentError, "layers"),
        (at(3, one_layer([6, 7], [8, 1])), range(6), rx.InvalidRoutingError, "position 4"),
        (at(3, one_layer([8, 1])), None, rx.InvalidRoutingError, "position 3"),
        (at(4, R[4:8]), range(6), rx.AlignmentError, "whole sequence"),
        (at(4, R[4:8], padding=1), range(9), rx.AlignmentError, "whole sequence"),
        (at(4, R[4:8]), "text", rx.FormatError, "token_ids"),
    ],
)
def test_a_failed_add_changes_nothing(routing, token_ids, error, message):
    trajectory = holding(R[:4], range(5), layout=SMALL, overlap="last")
    before = pickle.dumps(trajectory)
    with pytest.raises(error, match=message):
        trajectory.add(routing, token_ids)
    assert pickle.dumps(trajectory) == before
    trajectory.add(at(4, R[4:8]))
    assert_rows(held(trajectory), R[:8])


def test_next_start():
    trajectory = holding(R[:4])
    assert [trajectory.next_start(prompt) for prompt in (4, np.int64(9), [1] * 4)] == [3, 4, 3]
    assert Trajectory().next_start(5) == 0
    with pytest.raises(rx.AlignmentError, match="fork"):
        trajectory.next_start(3)


def test_rewritten_history():
    trajectory = holding(R[:59], range(60))
    rewritten = [*range(10), *range(100, 175)]
    with pytest.raises(rx.AlignmentError, match="from start 10"):
        trajectory.add(at(59, R[59:79]), rewritten[:80])
    branch = trajectory.fork(at=trajectory.shared_prefix(rewritten))
    assert branch.next_start(rewritten[:80]) == trajectory.next_start(rewritten[:80]) == 10
    other = rows(74, seed=1)
    branch.add(at(10, other), rewritten)
    assert_rows(branch.finish(85), with_filler(np.concatenate([R[:10], other])), padding=1)
    assert_rows(held(trajectory), R[:59])
    trajectory.add(at(10, other), rewritten)
    assert trajectory.finish(85) == branch.finish(85)


def test_a_shared_prefix_needs_token_ids():
    with pytest.raises(rx.AlignmentError, match="token_ids"):
        holding(R[:4]).shared_prefix([1, 2])


def test_finish_checks_the_count():
    trajectory = holding(R[:4], dtype="uint8")
    assert trajectory.finish(5).dtype == "uint8"
    for tokens in (3, 6):
        with pytest.raises(rx.AlignmentError, match="4 are held"):
            trajectory.finish(tokens)
    assert_rows(trajectory.finish(5, max_seq_len=2), R[:2])
    assert_rows(trajectory.finish(3, allow_surplus=True), R[:3])
    assert_rows(trajectory.finish(6, on_missing="fill", dtype="int16"), with_filler(with_filler(R[:4], -1)), padding=1)
    with pytest.raises(rx.MissingRoutingError):
        Trajectory().finish(3)
    with pytest.raises(rx.AlignmentError):
        trajectory.fork(at=5)
