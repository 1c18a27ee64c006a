import pickle
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import routed_experts as rx
from routed_experts import MoeLayout, Problem, RoutedExperts
from wire import DATA, GRANITE, SMALL, one_layer, rows, with_filler

DENSE_FIRST = MoeLayout(3, 2, 8, [0])


def test_a_trained_models_routing():
    ids = np.load(DATA / "routing" / "granite.npy")
    report = rx.check(ids, GRANITE)
    assert (report.ok, report.coverage, report.raise_for_problems()) == (True, 1, None)
    counts = [np.bincount(ids[:, layer].ravel(), minlength=32) for layer in range(24)]
    assert np.array_equal(rx.expert_load(ids, GRANITE), counts)


def test_missing_rows_are_no_fault_but_half_missing_ones_are():
    layout = MoeLayout(1, 2, 256)
    assert rx.check(one_layer([-1, -1], [-1, -1], [255, 3]), layout) == rx.Report(1 / 3, [])
    assert rx.check(one_layer([-1, 3]), layout).problems == [Problem("half_missing", 0, 1, 0)]
    assert rx.check([[[0, 0], [-1, -1], [1, 2]]], DENSE_FIRST).problems == [Problem("half_missing", 0, 1, 1)]


def test_skipped_capture_is_one_problem():
    report = rx.check(one_layer([0, 0], [0, 0], [0, 0], [2, 5], [0, 5]), SMALL)
    assert report == rx.Report(2 / 5, [Problem("uncaptured", 0, 3, None)])
    with pytest.raises(rx.InvalidRoutingError, match="uncaptured: tokens 0 to 2"):
        report.raise_for_problems()


def test_dense_layers_filler_and_top_1_zeros_are_no_fault():
    assert rx.check(RoutedExperts.from_numpy(with_filler(rows(4, DENSE_FIRST)), padding=1), DENSE_FIRST).ok
    assert rx.check([[[0]]], MoeLayout(1, 1, 8)).ok


def test_ranges_span_threads_and_use_the_models_numbers():
    ids = rows(600_000, DENSE_FIRST)[:, 1:]
    ids[5:590_000, 1] = 3
    ids[7, 0, 0] = 8
    problems = rx.check(RoutedExperts.from_numpy(ids, start=100), DENSE_FIRST).problems
    assert problems == [Problem("repeated", 105, 590_100, 2), Problem("out_of_range", 107, 108, 1)]


@given(st.integers(2, 12), st.integers(1, 7), st.data())
def test_one_repeat_is_found_anywhere(top_k, layers, data):
    layout = MoeLayout(layers, top_k, 300)
    ids = rows(300, layout)
    token, layer = data.draw(st.integers(0, 299)), data.draw(st.integers(0, layers - 1))
    a, b = data.draw(st.permutations(range(top_k)))[:2]
    ids[token, layer, [a, b]] = max(ids[token, layer, [a, b]])
    assert rx.check(ids, layout).problems == [Problem("repeated", token, token + 1, layer)]


def test_a_shape_that_is_not_the_layouts():
    for shape in [(0, 2, 2), (0, 2**40, 2)]:
        with pytest.raises(rx.AlignmentError, match="the layout expects 1 layers"):
            rx.check(RoutedExperts(shape=shape, data=b""), SMALL)


def test_load_leaves_out_filler_missing_rows_and_dense_layers():
    ids = np.array([[[0, 0], [1, 4], [2, 7]], [[-1, -1]] * 3, [[1, 2]] * 3])
    wanted = np.zeros((3, 8))
    wanted[[1, 1, 2, 2], [1, 4, 2, 7]] = 1
    for columns in (ids, ids[:, 1:]):
        assert np.array_equal(rx.expert_load(RoutedExperts.from_numpy(columns, padding=1), DENSE_FIRST), wanted)
    with pytest.raises(rx.InvalidRoutingError):
        rx.expert_load(one_layer([8, 1]), SMALL)


@pytest.mark.parametrize("build", [rx.pack, rx.stack])
def test_load_of_a_batch_and_under_a_mask(build):
    def counted(ids):
        return [[0] * 8] + [np.bincount(ids[:, layer].ravel(), minlength=8).tolist() for layer in (1, 2)]

    samples = [rx.Sample(range(count + 1), rows(count, DENSE_FIRST, count)) for count in (30, 11)]
    batch = build(samples, layout=DENSE_FIRST, pad="balanced")
    chosen = np.random.default_rng(0).random(batch.mask.shape) < 0.6
    assert rx.expert_load(batch, DENSE_FIRST).tolist() == counted(batch.ids[batch.mask])
    assert rx.expert_load(batch, DENSE_FIRST, mask=chosen).tolist() == counted(batch.ids[batch.mask & chosen])
    backwards = build(samples, layout=DENSE_FIRST, layers=[2, 1])
    assert rx.expert_load(backwards, DENSE_FIRST).tolist() == counted(batch.ids[batch.mask])
    late = samples[0].routing[5:]
    assert rx.expert_load(late, DENSE_FIRST, mask=np.arange(31) >= 20).tolist() == counted(np.asarray(late)[15:])
    for routing in (batch, samples[0]):
        with pytest.raises(rx.AlignmentError, match="mask"):
            rx.expert_load(routing, DENSE_FIRST, mask=[True] * 7)


@pytest.mark.parametrize("top_k", [1, 2])
def test_a_column_for_each_router_with_one_dense_and_one_mtp_layer(top_k):
    layout, shifted = MoeLayout(3, top_k, 8, [0]), rows(20, MoeLayout(3, top_k, 8))
    shifted[4] = -1
    assert rx.check(RoutedExperts.from_numpy(shifted, start=3), layout).problems == [Problem("not_dense", 3, 23, 0)]
    assert rx.check(rows(20, layout), layout).ok
    assert rx.check(shifted[:, 1:], layout).ok
    assert rx.check(np.full_like(shifted, -1), layout).ok


def test_stray_ids_in_a_dense_layer_are_no_fault():
    ids = rows(20, DENSE_FIRST)
    ids[:19, 0] = [1, 2]
    assert rx.check(ids, DENSE_FIRST).ok
    ids[:, 0] = [254, 255]
    assert rx.check(ids, DENSE_FIRST).ok


def test_diff_matches_sorting():
    layout = MoeLayout(3, 2, 3)
    a, b = rows(5000, layout), rows(5000, layout, seed=1)
    a[200] = b[50] = -1
    found = rx.diff(RoutedExperts.from_numpy(a, padding=1), RoutedExperts.from_numpy(b, start=100, dtype="int16"))
    changed = (np.sort(a[100:-1]) != np.sort(b[:4899])).any(axis=2)
    changed[[100, 50]] = False
    counts = 4897, changed.any(axis=1).sum(), changed.sum(axis=0).tolist(), 100 + changed.any(axis=1).argmax()
    rate = changed.sum() / (4897 * 3)
    assert found == rx.Diff(*counts, router_rate=rate, overlap=pytest.approx(1 - rate / 2))


def test_diff_needs_the_same_columns_but_no_common_position():
    assert rx.diff(rows(3), RoutedExperts.from_numpy(rows(3), start=9)).compared == 0
    with pytest.raises(rx.AlignmentError):
        rx.diff(rows(3), rows(3, DENSE_FIRST))


def test_zeros_are_no_load_on_expert_0():
    ids = rows(20, DENSE_FIRST)
    wanted = rx.expert_load(ids[10:], DENSE_FIRST) * [[1], [1], [0]]
    ids[:10] = ids[:, 2] = 0
    assert np.array_equal(rx.expert_load(ids, DENSE_FIRST), wanted)
    assert rx.expert_load([[[0]]], MoeLayout(1, 1, 2)).tolist() == [[1, 0]]


def test_coverage_counts_layers():
    ids = np.load(DATA / "routing" / "granite.npy")[:67]
    ids[:, 12:] = 0
    assert str(rx.check(ids, GRANITE)) == "coverage 50.0%, 12 problems"


@given(st.integers(1, 100), st.integers(0, 2000))
def test_a_row_that_repeats_for_32_tokens_is_stuck(length, start):
    ids = np.load(DATA / "routing" / "granite.npy")
    ids[start : start + length] = ids[start]
    wanted = [Problem("stuck", 7 + start, 7 + start + length, None)] * (length >= 32)
    assert rx.check(RoutedExperts.from_numpy(ids, start=7), GRANITE).problems == wanted


def test_stuck_runs_are_apart_and_span_threads():
    ids = np.repeat(np.load(DATA / "routing" / "granite.npy")[:4], [5, 9000, 40, 31], axis=0)
    assert rx.check(ids, GRANITE).problems == [Problem("stuck", 5, 9005, None), Problem("stuck", 9005, 9045, None)]


@pytest.mark.parametrize(("layers", "top_k"), [(1, 1), (2, 1), (1, 2), (4, 1), (8, 1), (4, 2)])
def test_narrow_rows_of_a_trained_model_are_not_stuck(layers, top_k):
    ids = np.load(DATA / "routing" / "granite.npy")
    for first in range(25 - layers):
        assert rx.check(ids[:, first : first + layers, :top_k], MoeLayout(layers, top_k, 32)).ok


def test_what_may_repeat():
    stale = RoutedExperts.from_numpy(one_layer(*[[1, 0]] * 67))
    assert rx.check(stale, SMALL).problems == [Problem("stuck", 0, 67, None)]
    assert not rx.check(rx.Sample(range(68), stale), SMALL).ok
    assert rx.check(rx.Sample([5] * 68, stale), SMALL).ok
    assert rx.check(stale[:63], SMALL).ok
    assert rx.check(stale, MoeLayout(1, 2, 2)).ok
    assert rx.check(one_layer(*[[-1, -1]] * 67), SMALL).ok


def test_problems_are_made_when_asked_for():
    ids = np.random.default_rng(0).integers(0, 32, (2000, 24, 8))
    before, report = sys.getallocatedblocks(), rx.check(ids, GRANITE)
    with pytest.raises(rx.InvalidRoutingError, match=f"and {report.problem_count - 5} more"):
        report.raise_for_problems()
    copy, first = pickle.loads(pickle.dumps(report)), report.first_problems(3)
    assert not report.ok
    assert sys.getallocatedblocks() - before < 2000 < report.problem_count
    assert copy == rx.Report(1.0, report.problems)
    assert (len(report.problems), report.problems[:3]) == (report.problem_count, first)
