import dataclasses
import pickle

import numpy as np
import pytest

import routed_experts as rx
from routed_experts import MoeLayout, RoutedExperts, Sample
from wire import DATA, rows

LAYOUT = MoeLayout(3, 2, 3, [0])


def samples(seed, lengths=(40, 25)):
    return [
        Sample(np.arange(length) + 100 * index, RoutedExperts.from_numpy(rows(length - 1, LAYOUT, seed + index)))
        for index, length in enumerate(lengths)
    ]


def by_sorting(a, b):
    """For each token and layer, whether the sets differ."""
    return (np.sort(a) != np.sort(b)).any(axis=-1)


@pytest.mark.parametrize("layout", [LAYOUT, None])
def test_rates_leave_out_dense_layers(layout):
    a, b = samples(0)[0], samples(5)[0]
    changed, found = by_sorting(np.asarray(a.routing), np.asarray(b.routing)), rx.diff(a, b, layout=layout)
    assert 0 < found.router_rate < found.token_rate < 1
    assert (found.token_rate, found.router_rate) == (changed.any(axis=1).mean(), changed[:, 1:].mean())
    assert pickle.loads(pickle.dumps(found)).router_rate == found.router_rate
    pairs = zip(*(np.asarray(side.routing)[:, 1:].reshape(-1, 2).tolist() for side in (a, b)), strict=True)
    assert found.overlap == pytest.approx(np.mean([len({*ours} & {*theirs}) / 2 for ours, theirs in pairs]))
    assert rx.diff(a, a).overlap == 1 > pickle.loads(pickle.dumps(found)).overlap == found.overlap
    assert dataclasses.replace(found) == found != dataclasses.replace(found, overlap=found.overlap / 2)
    assert rx.Diff(*dataclasses.astuple(found)) == found
    assert (rx.Diff(0, 0, [0], None).token_rate, rx.Diff(0, 0, [0], None).router_rate) == (0, 0)


def test_diffs_that_earlier_releases_pickled_open():
    stored = pickle.loads((DATA / "stored" / "0.2.0" / "diff.pickle").read_bytes())
    assert stored == rx.Diff(2, 1, [0, 1, 0], 1, router_rate=0.25, overlap=0.875)
    oldest = pickle.loads((DATA / "stored" / "0.1.0" / "objects.pickle").read_bytes())["diff"]
    assert oldest == rx.Diff(2, 0, [0, 0], None, router_rate=0, overlap=1)


@pytest.mark.parametrize("build", [rx.pack, rx.stack])
def test_batches_and_arrays(build):
    a, b = build(samples(0), layout=LAYOUT), build(samples(5), layout=LAYOUT, pad="repeat")
    chosen = np.random.default_rng(0).random(a.mask.shape) < 0.7
    changed = by_sorting(a.ids, b.ids) & (a.mask & chosen)[..., None]
    changed = changed.reshape(-1, 3)
    counts = (a.mask & chosen).sum(), changed.any(axis=1).sum(), changed.sum(axis=0).tolist()
    # With top-2 of three experts, two sets that differ have one expert in common.
    rate = changed.sum() / (2 * counts[0])
    wanted = rx.Diff(*counts, changed.any(axis=1).argmax(), router_rate=rate, overlap=pytest.approx(1 - rate / 2))
    lines = b.ids.reshape(-1, *b.ids.shape[-3:])
    for first, second in [(a, b), (a, b.ids), (a, lines), (lines, a)]:
        assert rx.diff(first, second, layout=LAYOUT, mask=chosen) == wanted
    assert rx.diff(a.ids, b.ids, layout=LAYOUT, mask=(a.mask & chosen).astype(int)) == wanted


def test_a_sample_against_a_capture_of_it():
    sample, capture = samples(0)[0], rows(40, LAYOUT)[None]
    assert rx.diff(sample, capture) == rx.diff(capture, sample) == rx.Diff(39, 0, [0, 0, 0], None)
    for wrong in (capture[:, 2:], np.concatenate([capture] * 2), np.concatenate([capture] * 2, axis=1)):
        with pytest.raises(rx.AlignmentError, match="expected rows of shape"):
            rx.diff(sample, wrong)


def test_a_mask_goes_by_position():
    a, b = samples(0)[0].routing, samples(5)[0].routing
    assert rx.diff(a, b[10:], mask=np.arange(40) >= 30) == rx.diff(a[30:], b)
    for wrong in (np.ones(29, bool), np.ones(41, bool), np.ones((2, 20), bool)):
        with pytest.raises(rx.AlignmentError, match="mask"):
            rx.diff(a, b[10:], mask=wrong)


def test_other_tokens_are_an_error():
    first, second = samples(0)
    edited = Sample(np.where(second.token_ids == 107, 1, second.token_ids), second.routing)
    assert rx.diff(second, edited[:7]).compared == 7
    for a, b, place in [
        (second, edited, "sample 0, position 7"),
        (rx.stack([first, second], layout=LAYOUT), rx.stack([first, edited], layout=LAYOUT), "sample 1, position 7"),
    ]:
        with pytest.raises(rx.AlignmentError, match=place) as caught:
            rx.diff(a, b)
        assert (caught.value.expected, caught.value.got, caught.value.position) == (107, 1, 7)


def test_batches_without_tokens_must_be_laid_out_alike():
    short, whole = [rows(5, LAYOUT), rows(2, LAYOUT)], [rows(6, LAYOUT), rows(3, LAYOUT)]
    right = rx.stack(short, [6, 3], layout=LAYOUT)
    assert rx.diff(right, rx.stack(whole, [6, 3], layout=LAYOUT)).compared == 7
    for a, b in [
        (right, rx.stack(short, [6, 3], layout=LAYOUT, side="left")),
        (right, rx.stack(short[::-1], [3, 6], layout=LAYOUT)),
        (right, rx.pack(short, [6, 3], layout=LAYOUT, pad_to=12)),
        (rx.pack(short, [6, 3], layout=LAYOUT, pad_to=12), rx.pack(short, [6, 3], layout=LAYOUT, align=4)),
    ]:
        with pytest.raises(rx.AlignmentError):
            rx.diff(a, b)


def test_batches_of_other_layers_are_not_compared():
    forwards, backwards = (rx.pack(samples(0), layout=LAYOUT, layers=layers) for layers in ([1, 2], [2, 1]))
    assert (
        rx.diff(backwards, backwards).changed_tokens == rx.diff(forwards, forwards, layout=LAYOUT).changed_tokens == 0
    )
    for first, layout in ((forwards, None), (backwards, LAYOUT)):
        with pytest.raises(rx.AlignmentError, match=r"layers \(1, 2\), in that order"):
            rx.diff(first, backwards, layout=layout)


def test_zero_rows_are_not_compared_and_lose_to_real_ones():
    real = rows(29, LAYOUT)
    assert rx.diff(real * 0, real).compared == rx.diff(real, real * 0).compared == 0
    assert rx.diff([[[0]]], [[[1]]]).changed_tokens == 1
    for overlap in ("first", "last"):
        for turns in ([real * 0, real], [real, real * 0]):
            trajectory = rx.Trajectory(LAYOUT, overlap=overlap)
            for turn in turns:
                trajectory.add(RoutedExperts.from_numpy(turn))
            assert np.array_equal(trajectory.finish(29), real)
            assert trajectory.changed_rows == 0
