"""What users stored with any release must open in every later one."""

import json
import pickle

import msgpack
import numpy as np
import pytest

import routed_experts as rx
from samples import assert_same_sample, assert_same_samples
from wire import DATA, assert_rows

STORED = DATA / "stored" / "0.1.0"
IDS = np.array([[[0, 0], [300, 44]], [[-1, -1], [-1, -1]], [[0, 0], [1, 2]]])


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("routing.protocol4.pickle", pickle.loads),
        ("routing.protocol5.pickle", pickle.loads),
        ("model_dump.msgpack", lambda data: rx.RoutedExperts(**msgpack.unpackb(data))),
        ("model_dump.json", lambda data: rx.RoutedExperts(**json.loads(data))),
    ],
)
def test_routing_opens(name, load):
    assert_rows(load((STORED / name).read_bytes()), IDS, start=5, padding=1)


def test_the_other_classes_open():
    stored = pickle.loads((STORED / "objects.pickle").read_bytes())
    assert stored["layout"] == rx.MoeLayout(2, 2, 512, [0])
    assert_rows(stored["trajectory"].finish(3), IDS)
    assert stored["trajectory"].shared_prefix([7, 8, 0]) == 2
    assert stored["batch"].mask.tolist() == [True, False, True]
    assert stored["report"] == rx.Report(1.0, [rx.Problem("repeated", 0, 1, 1)])
    assert stored["diff"].compared == 2


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        (b"\x2c\x01\x2c\x00", b"\x2c\xf1\x2c\x00", rx.InvalidRoutingError),
        (b"K\x03K\x02K\x02", b"K\x04K\x02K\x02", rx.FormatError),
        (b"K\x05K\x01", b"K\x05K\x09", rx.FormatError),
        (b"(K\x01C", b"(K\x02C", rx.FormatError),
    ],
)
def test_loading_checks_like_any_other_input(old, new, error):
    data = (STORED / "routing.protocol4.pickle").read_bytes()
    assert data.count(old) == 1
    with pytest.raises(error):
        pickle.loads(data.replace(old, new))


def test_an_old_error_and_stacked_batch_have_the_newer_attributes():
    stored = pickle.loads((STORED / "error_and_stack.pickle").read_bytes())
    error, batch = stored["error"], stored["stacked"]
    assert (type(error), error.field, error.expected, error.problem) == (rx.AlignmentError, None, None, error.args[0])
    assert batch.missing.tolist() == [[False, True, False, False], [False] * 4]
    assert batch.token_ids is None


def test_objects_that_hold_tokens_open():
    stored = pickle.loads((STORED.parent / "samples-1" / "objects.pickle").read_bytes())
    assert stored["sample"] == rx.Sample([7, 8, 9, 10], rx.RoutedExperts.from_numpy(IDS))
    assert stored["trajectory"].sample(pad=None) == stored["sample"]
    for sample in (stored["sample"], stored["trajectory"].sample()):
        assert (sample.generated, sample.logprobs, sample.extra) == (None, None, {})
    assert (stored["batch"].generated, stored["batch"].logprobs, stored["batch"].layers) == (None, None, None)
    assert stored["batch"].token_ids.tolist() == [7, 8, 9, 10]
    stored["shard"].verify([9, 10])
    assert stored["shard"].ids[0, 0].tolist() == [1, 2]
    assert (stored["error"].expected, stored["error"].got) == (3, 1)


def test_objects_with_a_loss_mask_and_shared_rows_open():
    stored = pickle.loads((STORED.parent / "samples-2" / "objects.pickle").read_bytes())
    first, second = stored["group"]
    assert second == rx.Sample([7, 8, 11], IDS[:2])
    assert first.routing_parts[0] is second.routing_parts[0]
    stored["fork"].add(rx.Sample([7, 8, 9, 10], None, generated=[0] * 4, logprobs=[0] * 4))
    for sample in (first, stored["fork"].sample(pad=None)):
        assert sample == rx.Sample([7, 8, 9, 10], IDS)
        assert (sample.generated.tolist(), sample.logprobs.tolist()) == ([0, 0, 1, 1], [0, 0, -0.5, -2])
        assert sample.extra == {"reward": 1.0}
    assert (stored["batch"].logprobs.tolist(), stored["batch"].layers) == ([0, 0, -0.5, -2], (1,))


EPISODE_ROWS = np.array([[[position % 8, (position + 1) % 8]] for position in range(20)])


def episodes():
    return pickle.loads((STORED.parent / "0.2.0" / "episodes.pickle").read_bytes())


def episode(tokens, sampled, rows, start=0, unknown=(), **extra):
    """A sample as those in that file: the tokens count from 0, and a sampled one's logprob is a quarter of it."""
    generated = np.isin(np.arange(tokens), sampled)
    logprobs = np.where(generated, -np.arange(tokens) / 4, 0)
    logprobs[list(unknown)] = np.nan
    routing = rx.RoutedExperts.from_numpy(EPISODE_ROWS[start:rows], start=start)
    return rx.Sample(range(tokens), routing, generated=generated, logprobs=logprobs, extra=extra)


@pytest.mark.parametrize(
    ("name", "tokens", "sampled", "unknown"),
    [
        ("two turns", 10, [2, 3, 4, 7, 8, 9], []),
        ("fork inside a turn", 8, [2, 3, 4, 7], []),
        ("fork at the last row", 9, [2, 3, 4, 7, 8, 9], []),
        ("aborted", 10, [2, 3, 4, 7, 8, 9], []),
        ("no routing", 5, [2, 3, 4], []),
        ("a turn without logprobs", 13, [2, 3, 4, 7, 8, 9, 11, 12], [7, 8, 9]),
    ],
)
def test_a_trajectory_of_0_2_0_goes_on(name, tokens, sampled, unknown):
    stored = episodes()[name]
    extra = {"task": "sum", "reward": 9.0} if "turn" in name or "fork" in name else {"task": "sum"}
    extra = {"no routing": {}, "a turn without logprobs": {"task": "sum"}}.get(name, extra)
    for trajectory in (pickle.loads(pickle.dumps(stored)), stored):
        assert trajectory.token_ids.tolist() == list(range(tokens))
        assert trajectory.sample(on_missing="fill").extra == extra
        trajectory.add(episode(16, [15], 15, trajectory.next_start(range(15))))
        assert_same_samples(trajectory.samples(pad=None), [episode(16, [*sampled, 15], 15, unknown=unknown, **extra)])
        trajectory.add(rx.Sample([0, 1, 50, 51], EPISODE_ROWS[:3], generated=[0, 0, 0, 1]))
        assert [len(sample) for sample in trajectory.samples()] == [16, 4]


def test_the_other_trajectories_and_samples_of_0_2_0_open():
    stored = episodes()
    two_turns, other_branch, cut = stored["samples"]
    assert_same_sample(two_turns[:9], episode(9, [2, 3, 4, 7, 8], 9, task="sum", reward=9.0))
    assert_same_sample(stored["two turns"].sample(), two_turns)
    assert_same_sample(stored["other branch"].sample(), other_branch)
    assert other_branch.logprobs.tolist() == [0, 0, -0.5, 0, -3]
    assert (cut.generated.tolist(), cut.logprobs, cut.routing.start) == ([0] * 7 + [1], None, 4)
    assert (len(stored["empty"]), stored["a turn without a mask"].sample().generated) == (0, None)
    assert stored["a turn without a mask"].fork(at=4).sample().generated.tolist() == [0, 0, 1, 1]
    assert_rows(stored["rows without tokens"].finish(9), EPISODE_ROWS[:9])
    changed = stored["changed rows"]
    assert (changed.changed_rows, changed.finish(4).dtype) == (1, "uint8")
    assert_rows(changed.finish(4), EPISODE_ROWS[[0, 1, 2, 7]])
    assert stored["negative token"].shared_prefix([5, -6, 8]) == 2
