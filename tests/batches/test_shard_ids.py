"""The ids that a rank gets."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import routed_experts as rx
from routed_experts import MoeLayout, RoutedExperts, Sharding
from shard_cases import DENSE_FIRST, all_ranks, make_samples, origins, worlds
from wire import DATA, GRANITE, SMALL, WHOLE_FORMS, one_layer, rows, with_filler


def assert_holds(shard, truths, lengths):
    """`truths` has every layer, and a row for each token, with -1 where there is no real one."""
    filler = np.full((shard.ids.shape[2],), -1)
    wanted = [
        [filler if sample < 0 else truths[sample][position, layer] for sample, position in origins(shard)]
        for layer in shard.layers
    ]
    assert shard.ids.tolist() == np.array(wanted).reshape(shard.ids.shape).tolist()
    is_real = [sample >= 0 and truths[sample][position].max() >= 0 for sample, position in origins(shard)]
    needs_row = [sample >= 0 and position < lengths[sample] - 1 for sample, position in origins(shard)]
    assert shard.mask.tolist() == is_real
    assert shard.missing.tolist() == [needs and not real for needs, real in zip(needs_row, is_real, strict=True)]
    assert shard.ids.flags.c_contiguous


@given(worlds(), st.lists(st.integers(1, 3), max_size=4), st.sampled_from(["int16", "int32", "int64"]), st.randoms())
def test_partial_routing_in_any_layers(world, layers, dtype, random):
    lengths, first, multiple = world
    sent, truths, columns = [], [], slice(random.randint(0, 1), None)
    for index, length in enumerate(lengths):
        ids, truth = rows(length, DENSE_FIRST, index), np.full((length, 4, 2), -1)
        start, end = sorted(random.choice([0, length, random.randint(0, length)]) for _ in range(2))
        truth[start:end] = ids[start:end]
        for position in random.sample(range(length), length // 4):
            ids[position], truth[position] = random.choice([0, -1]), -1
        routing = RoutedExperts.from_numpy(ids[start:end, columns], start=start)
        sent.append(None if start == end and random.random() < 0.5 else routing)
        truths.append(truth)
    options = {"layout": DENSE_FIRST, "pad_to_multiple": multiple, "on_missing": "fill", "dtype": dtype}
    sharding = random.choice(all_ranks(first))
    shard = rx.shard(sent, lengths, sharding=sharding, layers=layers, pad="missing", **options)
    assert (shard.layers, shard.ids.dtype) == (tuple(layers), dtype)
    assert_holds(shard, truths, lengths)

    repeated = rx.shard(sent, lengths, sharding=sharding, layers=[3], pad="repeat", **options)
    for row, (sample, position) in enumerate(origins(repeated)):
        if sample >= 0:
            real = np.flatnonzero(truths[sample][:, 3, 0] >= 0)
            nearest = [*real[:1], *real[real <= position]]
            assert repeated.ids[0, row].tolist() == (truths[sample][nearest[-1], 3].tolist() if nearest else [0, 0])


@pytest.mark.parametrize("top_k", [1, 2, 3, 4, 6, 8, 10, 16])
@pytest.mark.parametrize("layers", [range(20), [19, 0, 1, 11], [7]])
@pytest.mark.parametrize("held_as", [np.asarray, RoutedExperts.from_numpy], ids=["gathered", "in place"])
def test_many_tiles_and_threads(top_k, layers, held_as):
    layout = MoeLayout(20, top_k, 300)
    first = np.random.default_rng(0).integers(0, 300, (4099, 20, 1), np.int16)
    ids = (first + np.arange(top_k, dtype=np.int16) * 7) % 300
    sent = [held_as(ids), held_as(ids[:5])]
    shard = rx.shard(sent, [4100, 6], layout=layout, sharding=Sharding(), layers=layers, dtype="int64")
    assert np.array_equal(shard.ids[:, shard.mask], np.concatenate([ids, ids[:5]])[:, layers].swapaxes(0, 1))


@pytest.mark.parametrize("top_k", [6, 8])
@pytest.mark.parametrize("seed", range(6))
def test_long_and_short_samples_with_gaps(top_k, seed):
    """Tiles that are read in place alternate with gathered ones, at every alignment."""
    layout, random = MoeLayout(12, top_k, 32), np.random.default_rng(seed)
    lengths, sent, truths = random.choice([2, 31, 70, 129, 700, 1_500], 5).tolist(), [], []
    for index, length in enumerate(lengths):
        truth, start = rows(length, layout, index).astype(np.int16), random.integers(length // 2)
        truth[random.integers(length, size=2)] = truth[:start] = truth[-1] = -1
        sent.append(RoutedExperts.from_numpy(truth[start:-1], start=start))
        truths.append(truth)
    sharding = Sharding(cp=(seed % 2, 2), align=4)
    shard = rx.shard(sent, lengths, layout=layout, sharding=sharding, pad="missing", on_missing="fill")
    assert_holds(shard, truths, lengths)


@pytest.mark.parametrize("form", [*WHOLE_FORMS, "uint8", "int64"])
def test_real_routing_in_every_form(form):
    ids = np.load(DATA / "routing" / "granite.npy")[:199]
    sent = WHOLE_FORMS[form](ids) if form in WHOLE_FORMS else ids.astype(form)
    sharding, layers = Sharding(cp=(0, 2), align=4), [2, 3, 20]
    shard = rx.shard([sent], [200], layout=GRANITE, sharding=sharding, layers=layers, dtype="uint8")
    assert np.array_equal(shard.ids[:, :-1], ids[np.r_[:50, 150:199]][:, layers].swapaxes(0, 1))


def test_a_stage_without_routers():
    samples, sharding = make_samples([5, 3]), Sharding(sp=(1, 2))
    default, empty = (rx.shard(samples, layout=DENSE_FIRST, sharding=sharding, layers=x) for x in (None, []))
    assert (default.layers, empty.ids.shape) == ((1, 2, 3), (0, 4, 2))
    assert default.mask.tolist() == empty.mask.tolist() == [False, True, True, False]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ([3, 3], "repeated"),
        ([0, 0], "repeated"),
        ([1, 8], "id 8"),
        ([65537, 2], "id 65537"),
        ([-1, -1], "half missing"),
    ],
)
def test_a_fault_is_an_error_on_the_rank_that_holds_it(cell, message):
    ids = rows(8, DENSE_FIRST).astype(np.int64)
    ids[6, 2] = cell
    for rank, layers in itertools.product(range(2), ([1], [2], [1, 2, 3], [1, 3])):
        options = {"layout": DENSE_FIRST, "sharding": Sharding(sp=(rank, 2)), "layers": layers}
        if rank == 0 or 2 not in layers:
            assert rx.shard([ids], [8], **options).mask.all()
            continue
        with pytest.raises(rx.InvalidRoutingError, match=r"sample 0: .* position 6, layer 2") as caught:
            rx.shard([ids], [8], **options)
        assert message in str(caught.value)
        assert (caught.value.field, caught.value.position) == ("sample 0", 6)


@given(st.integers(2, 12), st.data())
def test_one_repeat_is_refused_anywhere(top_k, data):
    layout = MoeLayout(3, top_k, 20)
    ids = rows(300, layout)
    token, layer = data.draw(st.integers(0, 299)), data.draw(st.integers(0, 2))
    a, b = data.draw(st.permutations(range(top_k)))[:2]
    ids[token, layer, a] = ids[token, layer, b]
    with pytest.raises(rx.InvalidRoutingError, match=f"position {token}, layer {layer}"):
        rx.shard([RoutedExperts.from_numpy(ids)], [300], layout=layout, sharding=Sharding())


@pytest.mark.parametrize("dense", [[], [1]])
def test_every_pair_of_a_top_8_cell_is_compared(dense):
    layout = MoeLayout(3, 8, 32, dense)
    good = rows(3, layout)
    assert rx.check(good, layout).ok
    for (a, b), token, layer in itertools.product(itertools.combinations(range(8), 2), range(3), (0, 2)):
        ids = good.copy()
        ids[token, layer, a] = ids[token, layer, b]
        assert rx.check(ids, layout).problems == [rx.Problem("repeated", token, token + 1, layer)]
        with pytest.raises(rx.InvalidRoutingError, match=f"position {token}, layer {layer}"):
            rx.shard([ids], [3], layout=layout, sharding=Sharding())
    for bad in (32, -1, -2):
        good[2, 2, 7] = bad
        with pytest.raises(rx.InvalidRoutingError, match="position 2, layer 2"):
            rx.shard([good], [3], layout=layout, sharding=Sharding())


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "int64"])
@pytest.mark.parametrize("top_k", [3, 8])
def test_a_large_out_at_any_alignment(dtype, top_k):
    ids, layout = np.load(DATA / "routing" / "granite.npy")[:2177, :, :top_k], MoeLayout(24, top_k, 32)
    for offset in (0, 1, 4, 7):
        memory = np.full(offset + ids.size + 1, 77, dtype)
        rx.shard([ids], [2177], layout=layout, sharding=Sharding(), dtype=dtype, out=memory[offset:])
        assert np.array_equal(memory, np.r_[[77] * offset, ids.swapaxes(0, 1).ravel(), 77])


def test_uint8_refuses_what_it_cannot_hold():
    options = {"layout": MoeLayout(1, 2, 300), "sharding": Sharding(), "dtype": "uint8"}
    assert rx.shard([one_layer([255, 0])], [1], **options).ids.tolist() == [[[255, 0]]]
    for ids, length in [(one_layer([256, 0]), 1), (one_layer([255, 0]), 2)]:
        with pytest.raises(rx.InvalidRoutingError, match="does not fit uint8"):
            rx.shard([ids], [length], **options)


def test_out_is_any_flat_buffer_that_is_large_enough():
    ids, options = rows(3), {"layout": SMALL, "sharding": Sharding(), "pad": "zeros"}
    for out in (np.full(20, 7, np.int32), np.full(35, 7, np.uint8), bytearray(b"\7" * 35)):
        shard = rx.shard([ids], [4], out=out, **options)
        assert np.array_equal(shard.ids, with_filler(ids).swapaxes(0, 1))
        assert np.shares_memory(shard.ids, np.asarray(out))
        assert out[-1] == 7
    unaligned = np.zeros(40, np.uint8)[1:]
    for out in (np.zeros(7, np.int32), np.zeros(8, np.int64), np.zeros(16, np.int32)[::2], bytes(32), unaligned):
        with pytest.raises(rx.RoutingError, match="out must"):
            rx.shard([ids], [4], out=out, **options)
    with pytest.raises(TypeError, match="out must"):
        rx.shard([ids], [4], out=[0] * 8, **options)
