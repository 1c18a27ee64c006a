"""Which tokens a rank gets."""

import itertools
import json
import pickle

import numpy as np
import pytest
from hypothesis import given

import routed_experts as rx
from routed_experts import Sharding
from shard_cases import DENSE_FIRST, PADDING, all_ranks, make_samples, origins, worlds
from wire import DATA, SMALL, rows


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


@given(worlds().filter(lambda world: world[1].width is None))
def test_a_trainers_offsets_stand_for_its_padding(world):
    lengths, first, multiple = world
    offsets = [0, *itertools.accumulate(length + -length % first.align for length in lengths)]
    total = offsets[-1] + -offsets[-1] % multiple
    offsets = [*offsets[:-1], total] if first.tail == "last" and lengths else [*offsets, total]
    for rank in all_ranks(first):
        unpadded = Sharding(rank.cp, rank.sp, rank.split)
        shard = rx.shard(make_samples(lengths), layout=DENSE_FIRST, sharding=unpadded, offsets=np.array(offsets))
        assert origins(shard) == cut_lists(lengths, rank, multiple)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offsets": [0, 8]}, "each of the 2 samples, got 1"),
        ({"offsets": [0, 4, 12]}, "sample 0 has 5 tokens, but .* room for 4"),
        ({"offsets": [0, 6, 12]}, "multiple of 4, got 6"),
        ({"offsets": [0, 12, 8]}, "never fall"),
        ({"offsets": [4, 12, 16]}, "begin at 0"),
        ({"offsets": []}, "begin at 0"),
        ({"offsets": [0, 8, 12], "pad_to": 16}, "cannot go with"),
    ],
)
def test_offsets_that_do_not_fit(options, message):
    with pytest.raises(rx.RoutingError, match=message):
        rx.shard(make_samples([5, 3]), layout=DENSE_FIRST, sharding=Sharding(cp=(0, 2)), **options)
