"""Missing rows are refused on every rank, although rows that are known to be there are not searched."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import routed_experts as rx
from routed_experts import MoeLayout, RoutedExperts, Sample, Sharding
from routed_experts._values.routing import wrap
from wire import SMALL, WHOLE_FORMS, body, chat, rows, split

LAYOUTS = [
    MoeLayout(3, 2, 8),
    MoeLayout(3, 8, 16),
    MoeLayout(3, 1, 4),
    MoeLayout(3, 4, 8, dense_layers=[0]),
    MoeLayout(3, 4, 8, dense_layers=[2]),
    MoeLayout(3, 2, 8, hash_layers=[2]),
]


def random_ids(count, layout):
    """Also in dense and hash layers, whose ids must not make a missing row pass."""
    scores = np.random.default_rng(count).random((count, layout.layers, layout.num_experts))
    return scores.argsort(axis=-1)[..., : layout.top_k].astype(np.int16)


def first_missing(ids, layout):
    cells = np.asarray(ids)[:, list(layout.moe_layers)]
    is_blank = (cells == -1).all(axis=-1) | ((cells == 0).all(axis=-1) & (layout.top_k > 1))
    return next(iter(np.flatnonzero(is_blank.all(axis=-1)).tolist()), None)


def refused_position(sample, layout, lengths=None):
    """With no layers, `shard` copies no row, so it cannot come upon a missing one by chance."""
    try:
        rx.shard([sample], lengths, layout=layout, sharding=Sharding(), layers=())
    except rx.MissingRoutingError as error:
        return error.position
    return None


def out_of_band(routing, buffer_type):
    buffers = []
    stream = pickle.dumps(routing, 5, buffer_callback=buffers.append)
    buffers = [buffer_type(buffer) for buffer in buffers]
    return pickle.loads(stream, buffers=buffers), buffers


WAYS = {
    "from_numpy": RoutedExperts.from_numpy,
    "copy": lambda ids: RoutedExperts.from_numpy(ids).copy(),
    "constructor": lambda ids: RoutedExperts(shape=ids.shape, data=ids.tobytes()),
    "pickle": lambda ids: pickle.loads(pickle.dumps(RoutedExperts.from_numpy(ids), 5)),
    "mutable buffer": lambda ids: out_of_band(RoutedExperts.from_numpy(ids), bytearray)[0],
    "base64": lambda ids: rx.decode(split(ids)),
}


@given(st.sampled_from(LAYOUTS), st.sampled_from(list(WAYS)), st.integers(2, 20), st.randoms(use_true_random=False))
def test_views_and_joins_of_any_buffer(layout, way, count, random):
    ids = random_ids(count, layout)
    for row in random.sample(range(count), random.randint(0, 2)):
        ids[row, random.choice([list(layout.moe_layers), [-1]])] = random.choice([0, -1])
    routing, cut = WAYS[way](ids), random.randint(1, count - 1)
    assert refused_position(routing, layout, [count + 1]) == first_missing(ids, layout)
    assert refused_position(routing[:cut], layout, [cut + 1]) == first_missing(ids[:cut], layout)

    late = rx.shard([routing[cut:]], [count + 1], layout=layout, sharding=Sharding(), layers=(), on_missing="fill")
    assert late.mask[cut:count].tolist() == [first_missing(row[None], layout) is None for row in ids[cut:]]

    trajectory = rx.Trajectory()
    trajectory.add(routing[:cut], range(cut + 1))
    trajectory.add(routing[cut:], range(count + 1))
    assert refused_position(trajectory.sample(), layout) == first_missing(ids, layout)


@pytest.mark.parametrize("in_pieces", [False, True])
@pytest.mark.parametrize(("form", "blank"), [("vllm", 0), ("sglang", 0), ("sglang", -1)])
def test_one_missing_row_in_a_long_reply(form, blank, in_pieces):
    """So long that its rows bypass the cache, and are decoded in several tasks. The row size is no multiple of 3."""
    layout = MoeLayout(47, 8, 16)
    whole = np.tile(random_ids(100, layout), (16, 1, 1))
    for position in (None, 0, 346, 347, 348, 349, 1_599):
        ids = whole.copy()
        if position is not None:
            ids[position] = blank
        raw = body(chat(len(ids), 1, WHOLE_FORMS[form](ids)))
        pieces = [raw[at : at + 65_536] for at in range(0, len(raw), 65_536)]
        routing = rx.read(iter(pieces) if in_pieces else raw, layout=layout).routing()
        assert refused_position(routing, layout, [len(ids) + 1]) == position


def test_a_buffer_that_changes_is_searched_again():
    routing, [buffer] = out_of_band(RoutedExperts.from_numpy(rows(6)), bytearray)
    assert refused_position(routing, SMALL, [7]) is None
    np.frombuffer(buffer, np.int16).reshape(routing.shape)[4] = -1
    assert refused_position(routing, SMALL, [7]) == 4


def test_the_same_bytes_in_another_shape_are_searched_again():
    routing = RoutedExperts(shape=(2, 2, 2), data=np.array([0, 0, 1, 2, 3, 4, 5, 6], np.int16).tobytes())
    reshaped = wrap((routing.data, (4, 1, 2), "int16", 0, 0))
    assert refused_position(routing, MoeLayout(2, 2, 8), [3]) is None
    assert refused_position(reshaped, MoeLayout(1, 2, 8), [5]) == 0


BUILDS = [rx.pack, rx.stack, lambda samples, layout: rx.shard(samples, layout=layout, sharding=Sharding(), layers=())]


@pytest.mark.parametrize("build", BUILDS)
def test_rows_that_are_all_zeros_name_the_servers_kernel(build):
    good, zeros = Sample(range(6), rows(5)), np.zeros_like(rows(5))
    with pytest.raises(rx.MissingRoutingError, match=r"sample 1: .* kernel captured no routing") as caught:
        build([good, Sample(range(6), zeros)], layout=SMALL)
    assert "fill" not in str(caught.value)
    assert caught.value.remedy is None

    zeros[-1] = rows(1)
    with pytest.raises(rx.MissingRoutingError, match=r"position 0 is missing.*on_missing='fill'"):
        build([good, Sample(range(6), zeros)], layout=SMALL)
