"""Token ids, alignment, attention masks, and routing that is partial or not real."""

import dataclasses
import pickle
from functools import partial
from typing import get_type_hints

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.typing import NDArray

import routed_experts as rx
from routed_experts import MoeLayout, RoutedExperts, Sample, Sharding
from shard_cases import all_ranks
from wire import DATA, GRANITE, SMALL, b64, one_layer, rows, saved, vllm

DENSE_FIRST = MoeLayout(3, 2, 8, [0])
R = rows(30)
A, B = Sample([10, 11, 12], RoutedExperts.from_numpy(R[:2])), Sample([20, 21], RoutedExperts.from_numpy(R[2:3]))


def shard(*args, **options):
    return rx.shard(*args, sharding=Sharding(), **options)


every_builder = pytest.mark.parametrize("build", [rx.pack, rx.stack, shard])


@given(st.lists(st.integers(0, 9), max_size=5), st.integers(1, 4), st.randoms())
def test_partial_routing_matches_numpy(lengths, align, random):
    samples, truths = [], []
    for index, length in enumerate(lengths):
        ids, truth = rows(length, DENSE_FIRST, index), np.full((length, 3, 2), -1)
        start, end = sorted(random.randint(0, length) for _ in range(2))
        truth[start:end] = ids[start:end]
        for position in random.sample(range(length), length // 4):
            ids[position], truth[position] = random.choice([0, -1]), -1
        samples.append(RoutedExperts.from_numpy(ids[start:end], start=start) if start < end else None)
        truths.append(truth)
    options = {"layout": DENSE_FIRST, "pad": "missing", "on_missing": "fill"}

    def assert_holds(batch, places):
        wanted, missing = np.full(batch.ids.shape, -1), np.zeros(batch.mask.shape, bool)
        for place, truth in zip(places, truths, strict=True):
            wanted[place] = truth
            missing[place] = (truth[:, 1, 0] < 0) & (np.arange(len(truth)) < len(truth) - 1)
        assert np.array_equal(batch.ids, wanted)
        assert np.array_equal(batch.mask, wanted[..., 1, 0] >= 0)
        assert np.array_equal(batch.missing, missing)

    packed = rx.pack(samples, lengths, align=align, pad_to_multiple=5, **options)
    offsets = np.cumsum([0, *(length + -length % align for length in lengths)])
    assert (packed.offsets.tolist(), len(packed.ids)) == (offsets.tolist(), offsets[-1] + -offsets[-1] % 5)
    assert_holds(packed, [slice(first, first + length) for first, length in zip(offsets, lengths, strict=False)])

    cells = np.array([random.sample([1] * length + [0] * (12 - length), 12) for length in lengths]).reshape(-1, 12)
    stacked = rx.stack(samples, attention_mask=cells, **options)
    assert stacked.lengths.tolist() == lengths
    assert_holds(stacked, [(index, np.flatnonzero(line)) for index, line in enumerate(cells)])


def test_samples_bring_their_lengths_and_tokens():
    assert rx.pack([A, B], layout=SMALL, align=2, pad_to=7).token_ids.tolist() == [10, 11, 12, -1, 20, 21, -1]
    assert rx.stack(iter([A, B]), layout=SMALL, side="left").token_ids.tolist() == [[10, 11, 12], [-1, 20, 21]]
    assert rx.pack([A, B.routing], [3, 2], layout=SMALL).token_ids is None


@every_builder
def test_lengths_and_absent_routing(build):
    with pytest.raises(rx.AlignmentError, match="sample 1") as caught:
        build([A, B], [3, 1], layout=SMALL)
    assert (caught.value.expected, caught.value.got) == (2, 1)
    with pytest.raises(TypeError, match="lengths is needed: sample 1"):
        build([A, B.routing], layout=SMALL)
    with pytest.raises(rx.MissingRoutingError, match=r"sample 0.*on_missing='fill'"):
        build([Sample([1, 2], None)], layout=SMALL)
    assert build([Sample([1, 2], None)], layout=SMALL, on_missing="fill").missing.ravel().tolist() == [True, False]
    for surplus in (R[:5], RoutedExperts.from_numpy(R[:2], start=3)):
        with pytest.raises(rx.AlignmentError, match="sample 0"):
            build([surplus], [4], layout=SMALL, on_missing="fill")


def test_verify_names_the_sample_and_position():
    packed = rx.pack([A, Sample([], None), B], layout=SMALL, align=4, on_missing="fill")
    stacked = rx.stack([A, A[:1], B], layout=SMALL, attention_mask=[[1, 1, 1, 0], [0, 0, 0, 1], [0, 1, 0, 1]])
    for batch in (packed, stacked):
        tokens = np.where(batch.token_ids < 0, 99, batch.token_ids).astype(np.int64)
        batch.verify(tokens)
        with pytest.raises(rx.AlignmentError, match="sample 2, position 1") as caught:
            batch.verify(np.where(tokens == 21, 2**32 + 21, tokens))
        assert (caught.value.expected, caught.value.got, caught.value.position) == (21, 2**32 + 21, 1)
        with pytest.raises(rx.AlignmentError, match="shape"):
            batch.verify(tokens[..., :-1])
        with pytest.raises(rx.FormatError, match="integers"):
            batch.verify(tokens.astype(float))
    packed.verify(packed.token_ids[None].tolist())
    with pytest.raises(rx.RoutingError, match="no token ids"):
        rx.pack([R], [30], layout=SMALL).verify(range(30))


@pytest.mark.parametrize(
    ("cells", "options", "error"),
    [
        ([[1, 1, 0]], {}, rx.AlignmentError),
        ([[1, 1, 1, 1]], {"lengths": [3]}, rx.AlignmentError),
        ([[1, 1, 1]] * 2, {}, rx.AlignmentError),
        ([1, 1, 1], {}, rx.AlignmentError),
        ([[0, 0, 0, -np.inf]], {}, rx.FormatError),
        ([[1, 1, 2]], {}, rx.FormatError),
        ([[1, 1, 1]], {"pad_to": 4}, rx.RoutingError),
        ([[1, 1, 1]], {"side": "left"}, rx.RoutingError),
    ],
)
def test_an_attention_mask_that_does_not_fit(cells, options, error):
    with pytest.raises(error, match=r"attention_mask|sample 0"):
        rx.stack([A], layout=SMALL, attention_mask=cells, **options)


def test_uint8_refuses_what_it_cannot_hold():
    options, ids = {"layout": MoeLayout(2, 2, 300), "dtype": "uint8"}, np.array([[[255, 0], [1, 256]]])
    np.testing.assert_array_equal(rx.pack([ids], [1], layers=[0], **options).ids, np.uint8([[[255, 0]]]), strict=True)
    for length, more in [(1, {}), (2, {"layers": [0]}), (2, {"layers": [0], "pad": "missing"})]:
        with pytest.raises(rx.InvalidRoutingError, match="does not fit uint8"):
            rx.pack([ids], [length], **options, **more)


@every_builder
def test_filler_that_lost_its_mark_is_not_real(build):
    routing = rx.from_response(saved("vllm_granite_chat.json"))
    marked, bare = (build([sent], [len(routing)], layout=GRANITE) for sent in (routing, np.asarray(routing)))
    assert np.array_equal(bare.ids, marked.ids)
    assert bare.mask.ravel().tolist() == [True] * (len(routing) - 1) + [False]
    assert not bare.missing.any()


@every_builder
def test_zeros_are_missing_rows_unless_top_k_is_1(build):
    zeros = build([np.zeros((29, 24, 8), np.uint8)], [30], layout=GRANITE, on_missing="fill")
    assert (zeros.mask.sum(), zeros.missing.sum()) == (0, 29)
    assert build([[[[0]]]], [1], layout=MoeLayout(1, 1, 8)).mask.all()
    assert not build([[[[5, 5], [0, 0], [0, 0]]]], [1], layout=DENSE_FIRST).mask.any()
    assert build([one_layer([0, 1])], [1], layout=SMALL).mask.all()


@every_builder
@pytest.mark.parametrize("layers", [np.array([True]), [np.True_], np.array([0.0]), [False]])
def test_layers_must_be_integers(build, layers):
    with pytest.raises(TypeError, match="layers must be an integer"):
        build([A], layout=SMALL, layers=layers)


def test_out_must_not_hold_a_sample():
    old = R[:12].astype(np.int32)
    for call in [
        lambda: rx.pack([old[7:], old[:7]], [5, 7], layout=SMALL, out=old),
        lambda: rx.pack([R[:11], old[11:]], [11, 1], layout=SMALL, out=old),
        lambda: rx.stack([old[6:], old[:6]], [6, 6], layout=SMALL, out=old.reshape(2, 6, 1, 2)),
        lambda: shard([old[2:6]], [4], layout=SMALL, out=old.ravel()),
    ]:
        with pytest.raises(rx.RoutingError, match="out must not share memory"):
            call()
        assert np.array_equal(old, R[:12])
    text = bytearray(b64(R[:3].astype("<i4").tobytes()).encode())
    with pytest.raises(rx.RoutingError, match="out must not share memory"):
        shard([text], [3], layout=SMALL, out=text)
    assert np.array_equal(rx.pack([old[6:]], [6], layout=SMALL, out=old[:6]).ids, R[6:12])


@pytest.mark.parametrize("options", [None, {"side": "left"}, {"side": "right"}])
def test_missing_is_worked_out_where_it_was_not_given(options):
    ids = R[:6].copy()
    ids[[0, 3]] = -1
    build = rx.stack if options else rx.pack
    batch = build([ids, R[:2]], [7, 3], layout=SMALL, pad_to=12, on_missing="fill", **options or {})
    rebuilt = rx.Batch(batch.ids, batch.mask, batch.lengths, batch.offsets)
    assert batch.missing.sum() == 2
    assert np.array_equal(rebuilt.missing, batch.missing)
    assert rebuilt.token_ids is None


def test_old_and_new_pickles_have_every_attribute():
    stored = pickle.loads((DATA / "stored" / "0.1.0" / "objects.pickle").read_bytes())
    assert (stored["batch"].missing.tolist(), stored["batch"].token_ids) == ([False, True, False], None)
    assert rx.diff(stored["batch"], stored["batch"]).compared == 2
    assert (stored["diff"].token_rate, stored["diff"].router_rate) == (stored["diff"].changed_tokens / 2, 0)
    assert (stored["report"].problem_count, str(stored["report"])) == (1, "coverage 100.0%, 1 problem")
    for result in (rx.pack([A], layout=SMALL), shard([A], layout=SMALL)):
        dataclasses.replace(pickle.loads(pickle.dumps(result)), ids=None).verify([10, 11, 12])


def test_a_dense_layer_marked_65535_reads_as_zeros():
    ids = rows(5, DENSE_FIRST)
    ids[2] = 0
    marked = ids.astype(np.uint16)
    marked[:, 0] = 65535
    for build in (rx.pack, shard):
        got, wanted = (
            build([sent], [6], layout=DENSE_FIRST, pad="repeat", on_missing="fill") for sent in (marked, ids)
        )
        assert np.array_equal(got.ids, wanted.ids)
    assert rx.check(marked, DENSE_FIRST) == rx.check(ids, DENSE_FIRST)
    assert rx.diff(marked, ids, layout=DENSE_FIRST) == rx.Diff(4, 0, [0, 0, 0], None)


def test_a_batch_is_not_one_routing():
    with pytest.raises(TypeError, match=r"got a Batch.*batch.ids\[batch.mask\]"):
        rx.check(rx.pack([A], layout=SMALL), SMALL)


@given(st.integers(0, 1), st.integers(0, 6), st.sampled_from([0, -1]), st.sampled_from([[], [1], [2, 1]]))
def test_a_missing_row_is_refused_on_every_rank(index, position, blank, layers):
    ids = rows(16, DENSE_FIRST).reshape(2, 8, 3, 2)
    ids[index, position], ids[:, -1] = blank, blank
    samples = [Sample(range(8), routing) for routing in ids]
    ranks = all_ranks(Sharding(cp=(0, 2), sp=(0, 2), align=8))
    for build in [rx.pack, rx.stack, *(partial(rx.shard, sharding=rank, layers=layers) for rank in ranks)]:
        with pytest.raises(rx.MissingRoutingError, match="let the router choose") as caught:
            build(samples, layout=DENSE_FIRST)
        assert (caught.value.field, caught.value.position) == (f"sample {index}", position)
        assert build([samples[1 - index]], layout=DENSE_FIRST).mask.size
        assert build([samples[index][: position + 1]], layout=DENSE_FIRST).mask.size


@pytest.mark.parametrize("form", ["int8", "uint8", "int16", "int32", "int64", vllm])
@pytest.mark.parametrize("top_k", [1, 3, 8])
def test_another_ranks_missing_row_is_found_in_any_type(form, top_k):
    options = {"layout": MoeLayout(2, top_k, 8), "sharding": Sharding(sp=(0, 2)), "layers": [0]}
    for blank in [*[0] * (top_k > 1), *[-1] * (form not in ("uint8", vllm))]:
        ids = rows(600, options["layout"])
        ids[400, 1], ids[598] = blank, blank
        with pytest.raises(rx.MissingRoutingError, match="position 598"):
            rx.shard([form(ids) if callable(form) else ids.astype(form)], [600], **options)


@every_builder
@pytest.mark.parametrize("columns", [slice(None), slice(1, None)])
def test_a_dense_layer_cannot_be_chosen(build, columns):
    samples = [Sample([1, 2], rows(1, DENSE_FIRST)[:, columns])]
    with pytest.raises(rx.AlignmentError, match="layer 0 is dense"):
        build(samples, layout=DENSE_FIRST, layers=[1, 0])
    assert build(samples, layout=DENSE_FIRST, layers=np.array([2, 1])).layers == (2, 1)


@pytest.mark.parametrize(
    "build",
    [
        partial(rx.pack, pad_to=2**47),
        partial(rx.pack, align=2**46),
        partial(rx.stack, pad_to=2**46),
        partial(shard, pad_to=2**47, layers=[]),
        partial(rx.shard, sharding=Sharding(width=2**46)),
    ],
)
def test_a_batch_too_large_for_memory_says_its_size(build):
    with pytest.raises(MemoryError, match=rf"{2**47} tokens.* GiB"):
        build([A, B], layout=SMALL)


@given(st.lists(st.lists(st.sampled_from([0, 0, -0.5, -2]), max_size=9), min_size=1, max_size=4), st.randoms())
def test_each_tokens_values_lie_as_its_id_does(lines, random):
    samples = [Sample(range(len(x)), rows(len(x)), generated=np.array(x) != 0, logprobs=x) for x in lines]
    cells = np.array([random.sample([1] * len(x) + [0] * (12 - len(x)), 12) for x in lines])
    for build in (partial(rx.pack, align=4), partial(rx.stack, side="left"), partial(rx.stack, attention_mask=cells)):
        batch = build(samples, layout=SMALL)
        is_token, wanted = batch.token_ids >= 0, np.zeros(batch.mask.shape, np.float32)
        wanted[is_token] = np.concatenate(lines)
        np.testing.assert_array_equal(batch.logprobs, wanted, strict=True)
        np.testing.assert_array_equal(batch.generated, wanted != 0, strict=True)
        assert np.array_equal(batch.position, batch.token_ids)
        assert np.array_equal(batch.sample >= 0, is_token)
        assert batch.sample[is_token].tolist() == [index for index, line in enumerate(lines) for _ in line]


@pytest.mark.parametrize("build", [rx.pack, rx.stack])
def test_unknown_logprobs_are_nan_unless_none_is_known(build):
    known = Sample([1, 2, 3], rows(2), generated=[0, 1, 1], logprobs=[0, -0.5, -2])
    unknown, without_mask = Sample([4, 5, 6], rows(2), generated=[0, 1, 0]), Sample([7, 8, 9], rows(2))
    logprobs = build([known, unknown, without_mask], layout=SMALL).logprobs
    np.testing.assert_array_equal(logprobs.ravel(), [0, -0.5, -2, 0, np.nan, 0, np.nan, np.nan, np.nan])
    assert build([unknown, without_mask], layout=SMALL).logprobs is None
    assert build([known, rows(2)], [3, 3], layout=SMALL).logprobs is None


def test_type_hints_resolve():
    assert get_type_hints(rx.Batch)["missing"] == get_type_hints(rx.Shard)["missing"] == NDArray[np.bool_]
