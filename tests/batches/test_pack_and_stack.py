import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import routed_experts as rx
from routed_experts import MoeLayout, RoutedExperts
from wire import SMALL, one_layer, rows, vllm, with_filler

DENSE_FIRST = MoeLayout(3, 2, 8, [0])
R = rows(30)


@given(
    st.lists(st.tuples(st.integers(0, 6), st.sampled_from(["short", "padded", "full"]), st.booleans()), max_size=5),
    st.sampled_from(["int16", "int32", "int64"]),
    st.sampled_from(["left", "right"]),
)
def test_matches_numpy(specs, dtype, side):
    samples, truths = [], []
    for seed, (count, kind, has_missing) in enumerate(specs):
        ids = rows(count, DENSE_FIRST, seed)
        ids[: int(has_missing)] = -1
        sent = with_filler(ids, 5) if kind == "padded" else ids
        samples.append(RoutedExperts.from_numpy(sent, padding=int(kind == "padded")))
        truths.append(ids if kind == "full" else with_filler(ids, -1))
    lengths = [len(truth) for truth in truths]
    options = {"layout": DENSE_FIRST, "pad": "missing", "dtype": dtype, "on_missing": "fill"}

    packed = rx.pack(samples, lengths, pad_to_multiple=4, **options)
    wanted = np.concatenate([*truths, np.full((-sum(lengths) % 4, 3, 2), -1)]).astype(dtype)
    np.testing.assert_array_equal(packed.ids, wanted, strict=True)
    assert np.array_equal(packed.mask, wanted[:, 1, 0] >= 0)
    assert packed.offsets.tolist() == [0, *np.cumsum(lengths)]

    stacked = rx.stack(samples, lengths, pad_to=8, side=side, **options)
    wanted = np.full((len(specs), 8, 3, 2), -1, dtype)
    for line, truth in zip(wanted, truths, strict=True):
        line[slice(len(truth)) if side == "right" else slice(8 - len(truth), 8)] = truth
    np.testing.assert_array_equal(stacked.ids, wanted, strict=True)
    assert np.array_equal(stacked.mask, wanted[:, :, 1, 0] >= 0)
    assert stacked.lengths.tolist() == lengths


def test_a_batch_large_enough_for_threads():
    ids = np.random.default_rng(0).integers(0, 32, (3, 3000, 48, 8), np.uint8)
    batch = rx.stack(ids, [3001] * 3, layout=MoeLayout(48, 8, 32), side="left", pad_to=3002)
    assert np.array_equal(batch.ids[:, 1:-1], ids)
    assert batch.mask.sum() == 9000
    assert batch.ids.flags.writeable
    assert batch.mask.flags.writeable


@pytest.mark.parametrize("dtype", ["int16", "int32", "int64"])
@pytest.mark.parametrize("offset", [0, 1, 7])
def test_a_large_out_at_any_alignment(dtype, offset):
    layout = MoeLayout(7, 3, 300)
    ids = np.random.default_rng(0).integers(0, 300, (30_001, 7, 3))
    memory = np.full(offset + ids.size + 1, -7, dtype)
    rx.pack([ids[:1], ids[1:]], [1, 30_000], layout=layout, dtype=dtype, out=memory[offset:-1].reshape(ids.shape))
    assert np.array_equal(memory, np.r_[[-7] * offset, ids.ravel(), -7])


def test_offsets_count_tokens():
    assert rx.pack([R, R], [31, 31], layout=SMALL).offsets.tolist() == [0, 31, 62]


def test_mixed_id_widths_join_and_pack():
    layout, narrow, wide = MoeLayout(1, 2, 512), one_layer([255, 3]), one_layer([300, 44])
    samples = [rx.decode(vllm(narrow), dtype="uint8"), rx.decode(vllm(wide, "uint16"))]
    assert rx.pack(samples, [1, 1], layout=layout).ids.tolist() == [[[255, 3]], [[300, 44]]]
    trajectory = rx.Trajectory(layout)
    trajectory.add(samples[0])
    trajectory.add(RoutedExperts.from_numpy(wide, start=1))
    assert np.asarray(trajectory.finish(2)).tolist() == [[[255, 3]], [[300, 44]]]


def test_layers_are_the_models():
    ids = np.array([[[0, 0], [1, 4], [2, 7]]])
    for sample in (ids, ids[:, 1:]):
        assert rx.pack([sample], [1], layout=DENSE_FIRST, layers=[1, 2]).ids.tolist() == [[[1, 4], [2, 7]]]
        with pytest.raises(rx.AlignmentError, match="not layer 3"):
            rx.pack([sample], [1], layout=DENSE_FIRST, layers=[3])


@pytest.mark.parametrize(("top_k", "experts"), [(2, 8), (8, 128), (6, 300), (3, 7), (8, 160), (4, 4)])
def test_balanced_filler(top_k, experts):
    layout = MoeLayout(3, top_k, experts)
    sample = rows(3, layout)
    sample[1] = -1
    batch = rx.pack([sample] * 3, [4] * 3, layout=layout, pad_to=12 + experts, on_missing="fill")
    filler = batch.ids[~batch.mask]
    assert all(len(set(cell)) == top_k for cell in filler.reshape(-1, top_k).tolist())
    for layer in range(3):
        ids = filler[:, layer].ravel()
        for first in range(0, len(ids) - experts, 5):
            assert sorted(ids[first : first + experts]) == list(range(experts))
        for ranks in (ranks for ranks in (2, 4, 8, 16, 32, 64, 128) if experts % ranks == 0):
            running = np.eye(ranks)[ids // (experts // ranks)].cumsum(axis=0)
            assert np.ptp(running, axis=1).max() <= 1


def test_two_filler_rows_reach_four_ranks():
    batch = rx.pack([R[:1], R[:1]], [2, 2], layout=SMALL)
    assert sorted(batch.ids[~batch.mask].ravel() // 2) == [0, 1, 2, 3]


def test_repeat_stays_within_the_sample():
    batch = rx.stack([R[:2], R[5:6], R[:0]], [3, 2, 1], layout=SMALL, pad="repeat", side="left")
    assert np.array_equal(batch.ids, [R[[0, 1, 1]], R[[5, 5, 5]], R[:3] * 0])


def test_out():
    out = np.full((32, 1, 2), 77, np.int32)
    assert rx.pack([R], [31], layout=SMALL, pad_to=32, pad="zeros", out=out).ids is out
    assert np.array_equal(out, with_filler(with_filler(R)))
    read_only = np.frombuffer(bytes(out.nbytes), np.int32).reshape(out.shape)
    for bad in (out[:31], out.astype(np.int64), np.repeat(out, 2, axis=0)[::2], read_only):
        with pytest.raises(rx.RoutingError, match="out must"):
            rx.pack([R], [31], layout=SMALL, pad_to=32, out=bad)


@pytest.mark.parametrize("build", [rx.pack, rx.stack])
@pytest.mark.parametrize(
    ("sample", "length", "error"),
    [
        (R[:5], 7, rx.AlignmentError),
        (R[:5], 4, rx.AlignmentError),
        (RoutedExperts.from_numpy(R[:5], padding=1), 6, rx.AlignmentError),
        (R, 30, rx.AlignmentError),
        (rows(5, DENSE_FIRST), 5, rx.AlignmentError),
        (RoutedExperts.from_numpy(R[:5], start=2), 5, rx.AlignmentError),
        (one_layer([8, 1]), 1, rx.InvalidRoutingError),
        (one_layer([-1, 1]), 1, rx.InvalidRoutingError),
        (None, 5, rx.MissingRoutingError),
    ],
)
def test_errors_name_the_sample(build, sample, length, error):
    with pytest.raises(error, match="sample 1"):
        build([R[:2], sample], [2, length], layout=SMALL, pad_to=20)


@pytest.mark.parametrize("options", [{"pad": None}, {"dtype": "uint16"}, {"pad_to_multiple": 0}, {"layers": []}])
def test_bad_options(options):
    with pytest.raises(rx.RoutingError):
        rx.pack([R], [30], layout=SMALL, **options)


def test_balanced_filler_needs_a_layout():
    with pytest.raises(TypeError, match="layout must be a MoeLayout"):
        rx.pack([R], [31], layout=None)
