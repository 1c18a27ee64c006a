import itertools
import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import routed_experts as rx
from routed_experts import MoeLayout, RoutedExperts, Sample, Sharding
from wire import DATA, GRANITE, SMALL, WHOLE_FORMS, one_layer, rows, with_filler

DENSE_FIRST = MoeLayout(4, 2, 8, [0])
PADDING = (-1, -1)


def make_samples(lengths, layout=DENSE_FIRST):
    """Token ids are 1000 * sample + position."""
    return [
        Sample(1000 * index + np.arange(length), RoutedExperts.from_numpy(rows(max(length - 1, 0), layout, index)))
        for index, length in enumerate(lengths)
    ]


def origins(shard):
    return list(zip(shard.sample.tolist(), shard.position.tolist(), strict=True))


def cut_lists(lengths, sharding, multiple=1):
    """The oracle: a (sample, position) for each row, by cutting lists as a trainer cuts its tokens."""

    def padded(items, length):
        return items + [PADDING] * (length - len(items))

    def block(items, rank, size):
        return items[len(items) // size * rank :][: len(items) // size]

    def context_cut(items):
        rank, size = sharding.cp
        if sharding.split == "contiguous" or size == 1:
            return block(items, rank, size)
        return block(items, rank, 2 * size) + block(items, 2 * size - 1 - rank, 2 * size)

    lines = [[(sample, position) for position in range(length)] for sample, length in enumerate(lengths)]
    if sharding.width is not None:
        lines = [block(context_cut(padded(line, sharding.width)), *sharding.sp) for line in lines]
        return [row for position in zip(*lines, strict=True) for row in position]
    lines = [padded(line, len(line) + -len(line) % sharding.align) for line in lines]
    extra = [PADDING] * (-sum(map(len, lines)) % multiple)
    if sharding.split == "contiguous":
        return block(context_cut([*itertools.chain(*lines), *extra]), *sharding.sp)
    if sharding.tail == "last" and lines:
        lines[-1], extra = lines[-1] + extra, []
    return block([*itertools.chain(*map(context_cut, lines)), *block(extra, *sharding.cp)], *sharding.sp)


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


def test_every_frameworks_layout():
    cases = json.loads((DATA / "sharding-vectors.json").read_text())
    assert len(cases) == 1091
    samples = {lengths: make_samples(lengths) for lengths in {tuple(case["lengths"]) for case in cases}}
    for case in cases:
        batch, sharding = samples[tuple(case["lengths"])], Sharding(**case["sharding"])
        shard = rx.shard(batch, layout=DENSE_FIRST, sharding=sharding, **case["options"])
        wanted = [
            PADDING if sample < 0 else (sample, first + row)
            for sample, first, count in case["runs"]
            for row in range(count)
        ]
        assert origins(shard) == wanted, case
        for index, sample in enumerate(batch):
            mine = shard.mask & (shard.sample == index)
            assert np.array_equal(
                shard.ids[:, mine], np.asarray(sample.routing)[shard.position[mine], 1:].swapaxes(0, 1)
            )


@st.composite
def worlds(draw):
    """Lengths, the sharding of rank 0, and a `pad_to_multiple`, for which every size divides."""
    lengths, cp, sp = draw(st.lists(st.integers(0, 30), max_size=4)), draw(st.integers(1, 3)), draw(st.integers(1, 3))
    split, tail = draw(st.sampled_from(["zigzag", "contiguous"])), draw(st.sampled_from(["last", "own"]))
    chunks = 2 * cp if split == "zigzag" and cp > 1 else 1
    if draw(st.booleans()):
        width = max(lengths, default=0) + draw(st.integers(0, 3))
        return lengths, Sharding((0, cp), (0, sp), split, width=width + -width % (2 * cp * sp)), 1
    multiple = (cp if tail == "own" else 2 * cp) * sp * draw(st.integers(1, 3))
    return lengths, Sharding((0, cp), (0, sp), split, chunks * draw(st.integers(1, 3)), tail), multiple


def all_ranks(sharding):
    (_, cp), (_, sp) = sharding.cp, sharding.sp
    return [replace(sharding, cp=(c, cp), sp=(t, sp)) for c in range(cp) for t in range(sp)]


@given(worlds())
def test_the_ranks_together_hold_each_token_once(world):
    lengths, first, multiple = world
    samples, held = make_samples(lengths), []
    for sharding in all_ranks(first):
        shard = rx.shard(samples, layout=DENSE_FIRST, sharding=sharding, pad_to_multiple=multiple)
        assert origins(shard) == cut_lists(lengths, sharding, multiple)
        assert np.array_equal(shard.token_ids, np.where(shard.sample < 0, -1, 1000 * shard.sample + shard.position))
        assert (shard.ids[..., 0] != shard.ids[..., 1]).all()
        held += [token for token in shard.token_ids.tolist() if token >= 0]
    assert sorted(held) == [token for sample in samples for token in sample.token_ids.tolist()]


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
def test_many_tiles_and_threads(top_k, layers):
    layout = MoeLayout(20, top_k, 300)
    first = np.random.default_rng(0).integers(0, 300, (4099, 20, 1), np.int16)
    ids = (first + np.arange(top_k, dtype=np.int16) * 7) % 300
    shard = rx.shard([ids, ids[:5]], [4100, 6], layout=layout, sharding=Sharding(), layers=layers, dtype="int64")
    assert np.array_equal(shard.ids[:, shard.mask], np.concatenate([ids, ids[:5]])[:, layers].swapaxes(0, 1))


@pytest.mark.parametrize("form", [*WHOLE_FORMS, "uint8", "int64"])
def test_real_routing_in_every_form(form):
    ids = np.load(DATA / "routing" / "granite.npy")[:199]
    sent = WHOLE_FORMS[form](ids) if form in WHOLE_FORMS else ids.astype(form)
    sharding, layers = Sharding(cp=(0, 2), align=4), [2, 3, 20]
    shard = rx.shard([sent], [200], layout=GRANITE, sharding=sharding, layers=layers, dtype="uint8")
    assert np.array_equal(shard.ids[:, :-1], ids[np.r_[:50, 150:199]][:, layers].swapaxes(0, 1))


def test_a_stage_without_routers_and_a_dense_layer():
    samples, sharding = make_samples([5, 3]), Sharding(sp=(1, 2))
    default, empty, dense = (
        rx.shard(samples, layout=DENSE_FIRST, sharding=sharding, layers=x) for x in (None, [], [0])
    )
    assert (default.layers, empty.ids.shape) == ((1, 2, 3), (0, 4, 2))
    assert default.mask.tolist() == empty.mask.tolist() == dense.mask.tolist() == [False, True, True, False]
    assert not dense.ids[0, dense.mask].any()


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
        rx.shard([ids], [300], layout=layout, sharding=Sharding())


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
            rx.shard([ids], [3], layout=layout, sharding=Sharding(), layers=range(3))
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


@pytest.mark.parametrize(
    ("sharding", "options", "message"),
    [
        (Sharding(cp=(0, 2), align=2), {}, "align to be a multiple of 4"),
        (Sharding(cp=(0, 2), align=4), {"pad_to": 14}, "last sample to be a multiple of 4"),
        (Sharding(cp=(0, 2), align=4, tail="own"), {"pad_to": 13}, "padding at the end"),
        (Sharding(cp=(0, 3), split="contiguous"), {}, "total to be a multiple of 3"),
        (Sharding(sp=(0, 3)), {}, "multiple of 3, got 8"),
        (Sharding(cp=(0, 2), width=6), {}, "width to be a multiple of 4"),
        (Sharding(sp=(0, 2), width=5), {}, "multiple of 2, got 5"),
        (Sharding(width=4), {}, "sample 0 does not fit width=4"),
        (Sharding(width=8), {"pad_to": 16}, "for packed samples"),
        (Sharding(align=4), {"pad_to": 8}, "sample 1 does not fit pad_to=8"),
        (Sharding(), {"layers": [4]}, "not layer 4"),
        (Sharding(align=2**48), {}, "at most"),
    ],
)
def test_sizes_that_do_not_work(sharding, options, message):
    with pytest.raises(rx.RoutingError, match=message):
        rx.shard(make_samples([5, 3]), layout=DENSE_FIRST, sharding=sharding, **options)


def test_a_sharding_is_a_checked_value():
    assert Sharding(cp=[np.int64(1), 2]) == pickle.loads(pickle.dumps(Sharding((1, 2))))
    for options in [{"cp": (2, 2)}, {"sp": (-1, 2)}, {"align": 0}, {"split": "ring"}, {"tail": None}, {"width": -1}]:
        with pytest.raises(rx.RoutingError):
            Sharding(**options)
    for options in [{"cp": 2}, {"sp": (0.0, 2)}, {"align": True}]:
        with pytest.raises(TypeError):
            Sharding(**options)


def test_verify_tells_slimes_layout_from_verls():
    samples, ranks = make_samples([5, 3]), {"cp": (0, 2), "sp": (1, 2)}
    slime = rx.shard(samples, layout=DENSE_FIRST, sharding=Sharding(**ranks, align=4, tail="own"), pad_to_multiple=8)
    verl = rx.shard(samples, layout=DENSE_FIRST, sharding=Sharding(**ranks, align=8))
    assert slime.ids.shape == verl.ids.shape
    slimes_tokens = [1000, 0, 0, 0]
    slime.verify(slimes_tokens)
    with pytest.raises(rx.AlignmentError, match="sample 1, position 1") as caught:
        verl.verify(slimes_tokens)
    assert (caught.value.expected, caught.value.got, caught.value.position) == (1001, 0, 1)


def test_verify_takes_tokens_as_the_model_does():
    samples = make_samples([5, 3])
    packed = rx.shard(samples, layout=DENSE_FIRST, sharding=Sharding(sp=(1, 2)))
    packed.verify([[4, 1000, 1001, 1002]])
    packed.verify([[0, 1, 2, 3, 4, 1000, 1001, 1002]])
    padded = rx.shard(samples, layout=DENSE_FIRST, sharding=Sharding(sp=(0, 2), width=6))
    padded.verify([0, 1000, 1, 1001, 2, 1002])
    padded.verify([[0, 1, 2], [1000, 1001, 1002]])
    padded.verify([[0, 1, 2, 3, 4, 9], [1000, 1001, 1002, 9, 9, 9]])
    for shard, wrong in [
        (packed, [4, 1000, 1001]),
        (packed, [[4, 1000], [1001, 1002]]),
        (packed, [4, 1000, 1001, 1002, 0, 1, 2, 3]),
        (padded, [0, 1, 2, 1000, 1001, 1002]),
    ]:
        with pytest.raises(rx.AlignmentError):
            shard.verify(wrong)
    with pytest.raises(rx.RoutingError, match="no token ids"):
        rx.shard([rows(3)], [3], layout=SMALL, sharding=Sharding()).verify([1, 2, 3])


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
