"""Samples that hold their common rows once: from `share_prefixes`, and from the forks of a trajectory."""

import dataclasses
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import routed_experts as rx
from routed_experts import MoeLayout, RoutedExperts, Sample, Sharding, Trajectory, share_prefixes
from shard_cases import all_ranks
from wire import SMALL, rows, with_filler

WIDE = MoeLayout(48, 8, 32)
ROW_BYTES, PROMPT, COMPLETION = 48 * 8 * 2, 1_000, 100
CHOICES = np.array([[[1, 2]], [[3, 4]], [[-1, -1]]])


@st.composite
def similar_samples(draw):
    """Tokens and rows come from so few values that samples agree and part in every way."""
    steps = np.array(draw(st.lists(st.sampled_from([(0, 0)] * 4 + [(1, 0), (0, 1), (0, 2)]), max_size=7)), int)
    tokens, choices = steps.reshape(-1, 2).T
    start, padding = min(draw(st.sampled_from([0, 0, 0, 2])), len(tokens)), draw(st.integers(0, 1))
    ids = CHOICES[choices[start:]]
    routing = RoutedExperts.from_numpy(ids, start=start, padding=min(padding, len(ids)))
    routing = draw(st.sampled_from([routing, routing, routing[: len(ids) - routing.padding], None]))
    return Sample(tokens, routing, generated=tokens, logprobs=-tokens, extra={"reward": draw(st.integers())})


def distinct_rows(samples):
    """The nodes of a tree of all real rows, and each sample's own filler."""
    nodes, filler = set(), 0
    for sample in (sample for sample in samples if sample.routing is not None):
        routing, ids = sample.routing, np.asarray(sample.routing)
        for count in range(1, len(ids) - routing.padding + 1):
            nodes.add((routing.start, sample.token_ids[: routing.start + count].tobytes(), ids[:count].tobytes()))
        filler += routing.padding
    return len(nodes) + filler


def rows_held(samples):
    return sum({id(part): len(part) for sample in samples for part in sample.routing_parts}.values())


def members(sample):
    return sample, repr(sample), hash(sample), sample.generated.tolist(), sample.logprobs.tolist(), sample.extra


@given(st.lists(similar_samples(), max_size=8), st.integers(0, 8))
def test_every_common_row_is_held_once_and_nothing_changes(samples, end):
    # A sample's parts may be those of an earlier call.
    shared = share_prefixes(iter(share_prefixes(samples[:3]) + samples[3:]))
    restored = pickle.loads(pickle.dumps(shared))
    for same in (shared, restored):
        assert list(map(members, same)) == list(map(members, samples))
        assert [members(sample[:end]) for sample in same] == [members(sample[:end]) for sample in samples]
        assert rows_held(same) <= distinct_rows(samples)


@given(st.lists(similar_samples(), max_size=5), st.sampled_from(["repeat", "balanced"]), st.randoms())
def test_batches_do_not_depend_on_the_parts(samples, pad, random):
    rank = random.choice(all_ranks(Sharding(cp=(0, 2), sp=(0, 2), align=8, width=random.choice([None, 8]))))

    def outcome(build, given, **options):
        try:
            result = build(given, layout=SMALL, pad=pad, **options)
        except rx.RoutingError as error:
            return repr(error)
        return [np.asarray(getattr(result, field.name)).tolist() for field in dataclasses.fields(result)]

    for on_missing in ("raise", "fill"):
        for build, options in [(rx.pack, {}), (rx.stack, {"side": "left"}), (rx.shard, {"sharding": rank})]:
            options["on_missing"] = on_missing
            assert outcome(build, share_prefixes(samples), **options) == outcome(build, samples, **options)


def group(count=8):
    prompt = rows(PROMPT, WIDE)
    for index in range(count):
        ids = with_filler(np.concatenate([prompt, rows(COMPLETION - 1, WIDE, seed=index + 1)]))
        tokens = [*range(PROMPT), *[index] * COMPLETION]
        yield Sample(tokens, RoutedExperts.from_numpy(ids, padding=1), generated=np.arange(len(ids)) >= PROMPT)


def from_forks():
    first, *others = group()
    trunk = Trajectory(WIDE)
    trunk.add(first)
    forks = [trunk.fork(at=PROMPT) for _ in others]
    for fork, sample in zip(forks, others, strict=True):
        fork.add(sample)
    return [trajectory.sample() for trajectory in (trunk, *forks)]


@pytest.mark.parametrize("make", [lambda: share_prefixes(group()), from_forks])
def test_one_pickle_holds_the_prompt_once(make):
    samples = make()
    assert samples == list(group())
    for _ in range(2):
        assert len(pickle.dumps(samples, 5)) < 1.05 * (PROMPT + 8 * COMPLETION) * ROW_BYTES
        cut = [sample[: 100 * (index + 1)].with_extra(index=index) for index, sample in enumerate(samples)]
        assert len(pickle.dumps(cut)) < 1.05 * 800 * ROW_BYTES
        assert len(pickle.dumps(cut[0])) < 1.05 * 100 * ROW_BYTES
        assert pickle.loads(pickle.dumps(cut)) == cut
        samples = pickle.loads(pickle.dumps(samples, 5))


def test_sharing_ends_at_the_first_id_that_differs():
    first = next(group())
    ids = first.routing.to_numpy()
    ids[777, -1, -1] ^= 1
    other = Sample(first.token_ids, ids)
    a, b = share_prefixes([first, other])
    assert (a, b, len(a.routing_parts[0]), rows_held([a, b])) == (first, other, 777, 2 * len(first) - 777)


def test_other_shapes_and_types_are_left_apart():
    ids = np.ones((4, 2, 2), np.int16)
    samples = [Sample(range(4), x) for x in (ids, ids.reshape(4, 1, 4), np.ones((4, 2, 2), np.uint8))]
    assert share_prefixes(samples) == samples


def test_no_large_parent_stays_alive_and_no_joined_copy():
    tracemalloc.start()
    try:
        data, tokens = rows(5_000, WIDE).astype("<i2").tobytes(), np.arange(5_000)
        parent = Sample(tokens, RoutedExperts(shape=(5_000, 48, 8), data=data), logprobs=-tokens)
        kept = share_prefixes([parent[:10], parent[:12]]) + share_prefixes([parent[:10]])
        del data, tokens, parent
        assert kept[1].routing is not kept[1].routing
        assert tracemalloc.get_traced_memory()[0] < 22 * ROW_BYTES + 15_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("pad", ["zeros", "repeat", "missing", "balanced", None])
@pytest.mark.parametrize("options", [{}, {"max_seq_len": 3}, {"max_seq_len": 7}, {"dtype": "uint8"}])
@pytest.mark.parametrize("tokens", [5, 6, 9])
def test_a_trajectorys_sample_has_the_rows_of_finish(pad, options, tokens):
    trajectory, options = Trajectory(SMALL), {"pad": pad, "on_missing": "fill", **options}
    trajectory.add(share_prefixes([Sample(range(2), rows(2)), Sample(range(5), rows(5))])[1])
    trajectory.add(Sample(range(tokens), None))
    try:
        wanted = trajectory.finish(tokens, **options)
    except rx.InvalidRoutingError:
        with pytest.raises(rx.InvalidRoutingError):
            trajectory.sample(**options)
    else:
        assert trajectory.sample(**options).routing == wanted
