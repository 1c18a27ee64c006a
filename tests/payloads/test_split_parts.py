"""The split form, the window and the filler."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import routed_experts as rx
from wire import SMALL, assert_rows, rows, split, with_filler

R = rows(12)


def compose(prompt, completion, prompt_len, completion_len, **options):
    return rx.compose_split_routed_experts(
        prompt_routed_experts=prompt,
        completion_routed_experts=completion,
        prompt_len=prompt_len,
        completion_len=completion_len,
        **options,
    )


@given(
    prompt_len=st.integers(1, 40),
    completion_len=st.integers(0, 40),
    layout=st.builds(rx.MoeLayout, st.integers(1, 9), st.integers(1, 9), st.just(200)),
    window=st.none() | st.integers(0, 90),
    pad=st.sampled_from(["zeros", "repeat", "missing", None]),
    form=st.sampled_from([split, np.ndarray.tolist, np.asarray, rx.RoutedExperts.from_numpy]),
)
def test_matches_the_naive_recipe(prompt_len, completion_len, layout, window, pad, form):
    ids = rows(prompt_len + max(completion_len - 1, 0), layout)
    whole = ids.tolist()
    if completion_len and pad:
        whole.append({"zeros": ids[0] * 0, "repeat": ids[-1], "missing": ids[0] * 0 - 1}[pad].tolist())
    kept = np.array(whole[:window]).reshape(-1, *ids.shape[1:])
    got = compose(
        form(ids[:prompt_len]), form(ids[prompt_len:]), prompt_len, completion_len, max_seq_len=window, pad=pad
    )
    assert_rows(got, kept, padding=int(len(kept) > len(ids)))


@pytest.mark.parametrize(("prompt_len", "completion_len", "window"), [(6, 3, 4), (3, 5, 5)])
def test_the_window_counts_the_prompt(prompt_len, completion_len, window):
    parts = split(R[:prompt_len]), split(R[prompt_len : prompt_len + completion_len - 1])
    assert_rows(compose(*parts, prompt_len, completion_len, max_seq_len=window), R[:window])


def test_rows_past_the_window_are_not_decoded():
    ids = rows(3000)
    part = split(ids)
    part["data"] = part["data"][:8000] + "?" * (len(part["data"]) - 8000)
    assert_rows(compose(part, None, 3000, 1, max_seq_len=1000), ids[:1000])
    with pytest.raises(rx.FormatError, match="offset 8000"):
        compose(part, None, 3000, 1)


def test_no_parts_is_no_routing():
    assert compose(None, None, 3, 2) is None


@pytest.mark.parametrize("completion", [None, split(R[:1]), split(R[:0]), "garbage"])
def test_one_sampled_token_ignores_the_completion_part(completion):
    assert_rows(compose(split(R[:3]), completion, 3, 1), with_filler(R[:3]), padding=1)


def test_an_absent_part_is_named_or_filled():
    with pytest.raises(rx.MissingRoutingError, match="prompt_routed_experts"):
        compose(None, split(R[3:5]), 3, 3)
    with pytest.raises(rx.MissingRoutingError, match="completion_routed_experts"):
        compose(split(R[:3]), None, 3, 3)
    no_prompt, no_completion = R[:5].copy(), R[:5].copy()
    no_prompt[:3] = no_completion[3:] = -1
    assert_rows(compose(None, split(R[3:5]), 3, 3, on_missing="fill"), with_filler(no_prompt), padding=1)
    assert_rows(compose(split(R[:3]), None, 3, 3, on_missing="fill"), with_filler(no_completion), padding=1)


@pytest.mark.parametrize(
    ("prompt", "completion", "message"),
    [
        (R[:2], R[3:5], "expected 3 rows, got 2"),
        (R[:4], R[3:5], "expected 3 rows, got 4"),
        (R[:3], R[3:4], "expected 2 rows .* got 1"),
        (R[:3], R[3:6], "expected 2 rows .* got 3"),
        (R[:3], rows(2, rx.MoeLayout(2, 1, 8)), r"expected 1 layers and top_k 2 .* \[2, 2, 1\]"),
    ],
)
def test_counts_are_checked_even_outside_the_window(prompt, completion, message):
    with pytest.raises(rx.AlignmentError, match=message):
        compose(split(prompt), split(completion), 3, 3, max_seq_len=1)


def test_parts_must_be_at_their_positions():
    whole = rx.RoutedExperts.from_numpy(R)
    assert_rows(compose(whole[:3], whole[3:5], 3, 3), with_filler(R[:5]), padding=1)
    for parts in [(whole[1:4], whole[3:5]), (whole[:3], whole[4:6])]:
        with pytest.raises(rx.AlignmentError):
            compose(*parts, 3, 3)


def test_surplus_completion_rows():
    assert_rows(compose(split(R[:3]), split(R[3:7]), 3, 3, allow_surplus=True), with_filler(R[:5]), padding=1)


def test_balanced_filler():
    assert np.asarray(compose(split(R[:3]), None, 3, 1, pad="balanced", layout=SMALL))[-1].tolist() == [[0, 4]]
    with pytest.raises(rx.RoutingError, match="layout="):
        compose(split(R[:3]), None, 3, 1, pad="balanced")


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"pad": "ones"}, rx.RoutingError),
        ({"on_missing": "skip"}, rx.RoutingError),
        ({"dtype": "int32"}, rx.RoutingError),
        ({"threads": 0}, rx.RoutingError),
        ({"max_seq_len": -1}, rx.AlignmentError),
        ({"max_seq_len": 2.0}, TypeError),
        ({"max_bytes": 15}, rx.LimitError),
        ({"pad": "missing", "dtype": "uint8"}, rx.InvalidRoutingError),
        ({"layout": rx.MoeLayout(2, 2, 8)}, rx.AlignmentError),
        ({"layout": (1, 2, 8)}, TypeError),
        ({"max_len": 3}, TypeError),
    ],
)
def test_bad_options(options, error):
    with pytest.raises(error):
        compose(split(R[:3]), None, 3, 1, **options)


@pytest.mark.parametrize("length", [2**40, 2**63, 10**30])
def test_a_huge_fill_is_refused(length):
    with pytest.raises(rx.LimitError):
        compose(split(R[:3]), None, 3, length, on_missing="fill")


def test_slicing_is_by_position():
    routing = rx.RoutedExperts.from_numpy(R[:5], start=3, padding=1)
    view = rx.slice_routed_experts(routing, 5)
    assert_rows(view, R[:2], start=3)
    assert np.shares_memory(np.asarray(view), np.asarray(routing))
    assert rx.slice_routed_experts(routing, 8) == routing
    assert len(rx.slice_routed_experts(routing, 1)) == 0
    assert rx.slice_routed_experts(routing.model_dump(), 5) == view
    assert_rows(rx.slice_routed_experts(split(R), 4), R[:4])
    for end in (-1, 9, 10**30):
        with pytest.raises(rx.AlignmentError):
            rx.slice_routed_experts(routing, end)
