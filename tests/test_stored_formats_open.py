"""What users stored with any release must open in every later one."""

import json
import pickle

import msgpack
import numpy as np
import pytest

import routed_experts as rx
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
