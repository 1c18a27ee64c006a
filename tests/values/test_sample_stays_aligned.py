import copy
import dataclasses
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import routed_experts as rx
from routed_experts import RoutedExperts, Sample
from wire import assert_rows, rows

R = rows(12)


@given(st.integers(0, 6), st.integers(0, 6), st.integers(0, 6), st.integers(0, 2))
def test_the_routing_ends_with_the_tokens(tokens, start, count, padding):
    routing = RoutedExperts.from_numpy(R[:count], start=start, padding=min(count, padding))
    end = start + count
    if (end == tokens and routing.padding < 2) or (end == tokens - 1 and not routing.padding):
        assert len(Sample(range(tokens), routing)) == tokens
    else:
        with pytest.raises(rx.AlignmentError) as caught:
            Sample(range(tokens), routing)
        assert (caught.value.expected, caught.value.got) == (tokens, end)


@pytest.mark.parametrize("end", range(-9, 10))
def test_tokens_and_rows_are_cut_together(end):
    cut = Sample(range(8), RoutedExperts.from_numpy(R[3:8], start=3, padding=1))[:end]
    kept = list(range(8))[:end]
    assert cut.token_ids.tolist() == kept
    assert_rows(cut.routing, R[3 : len(kept)], start=min(3, len(kept)), padding=int(len(kept) == 8))


def test_only_a_prefix_can_be_cut():
    sample = Sample(range(4), None)
    assert sample[:2] == Sample([0, 1], None)
    for cut, error in [(slice(1, None), rx.RoutingError), (slice(None, None, 2), rx.RoutingError), (0, TypeError)]:
        with pytest.raises(error):
            sample[cut]


def test_it_cannot_be_changed():
    given_ids = np.arange(3, dtype=np.int32)
    sample = Sample(given_ids, None)
    given_ids[0] = 9
    np.testing.assert_array_equal(sample.token_ids, np.arange(3, dtype=np.int32), strict=True)
    with pytest.raises(ValueError, match="WRITEABLE"):
        sample.token_ids.flags.writeable = True
    with pytest.raises(dataclasses.FrozenInstanceError):
        sample.routing = None


@pytest.mark.parametrize("token_ids", [[1.5], [[1]], "text", None, [True], [-1], [2**31], [2**70]])
def test_what_is_no_token_id(token_ids):
    with pytest.raises(rx.FormatError, match="token_ids"):
        Sample(token_ids, None)


def test_it_is_a_value_and_crosses_processes_without_a_copy():
    sample, buffers = Sample(range(13), RoutedExperts.from_numpy(R)), []
    restored = pickle.loads(pickle.dumps(sample, 5, buffer_callback=buffers.append), buffers=buffers)
    assert {restored} == {sample} == {pickle.loads(pickle.dumps(sample, 2))}
    assert np.shares_memory(np.asarray(restored.routing), np.asarray(sample.routing))
    assert sample not in (Sample(range(1, 14), sample.routing), Sample(range(13), None))


MASK, LOGPROBS = [0, 0, 1, 1, 0, 1], [0, 0, -0.5, -0.0, 0, -2]


def trainable():
    return Sample(range(6), R[:5], generated=MASK, logprobs=LOGPROBS, extra={"reward": 1.0})


@pytest.mark.parametrize("end", range(8))
@pytest.mark.parametrize("carry", [copy.copy, copy.deepcopy, lambda sample: pickle.loads(pickle.dumps(sample))])
def test_the_mask_logprobs_and_extra_follow_their_tokens(end, carry):
    sample = carry(trainable()[:end])
    np.testing.assert_array_equal(sample.generated, np.array(MASK[:end], bool), strict=True)
    assert sample.logprobs.tobytes() == np.array(LOGPROBS[:end], np.float32).tobytes()
    assert sample.extra == {"reward": 1.0}
    assert sample == Sample(range(6), R[:5])[:end]
    for values in (sample.generated, sample.logprobs):
        with pytest.raises(ValueError, match="WRITEABLE"):
            values.flags.writeable = True


def test_with_extra_shares_the_rest_and_changes_nothing():
    sample = trainable()
    scored = sample.with_extra(reward=0.0, self=3)
    assert (sample.extra, scored.extra) == ({"reward": 1.0}, {"reward": 0.0, "self": 3})
    assert all(getattr(scored, name) is getattr(sample, name) for name in ("token_ids", "routing", "logprobs"))
    with pytest.raises(TypeError):
        sample.extra["reward"] = 2


def test_what_is_unknown_is_none():
    sample = pickle.loads(pickle.dumps(Sample([1], None)))
    assert (sample.generated, sample.logprobs, sample.routing_shape, sample.extra) == (None, None, None, {})


def test_the_callers_values_are_not_kept():
    ids, mask, logprobs, extra = R[:5].astype(np.uint8), np.array(MASK, bool), np.float32(LOGPROBS), {"a": 1}
    sample = Sample(range(6), ids, generated=mask, logprobs=logprobs, extra=extra)
    ids[:], mask[:], logprobs[:], extra["a"] = 0, False, 0, 2
    assert (sample.generated.tolist(), sample.logprobs.tolist(), sample.extra) == (MASK, LOGPROBS, {"a": 1})
    assert sample.routing == RoutedExperts.from_numpy(R[:5].astype(np.uint8), dtype="uint8")


@pytest.mark.parametrize(
    ("given", "error", "field"),
    [
        ({"generated": MASK[2:]}, rx.AlignmentError, "generated"),
        ({"generated": [MASK]}, rx.AlignmentError, "generated"),
        ({"logprobs": [*LOGPROBS, 0]}, rx.AlignmentError, "logprobs"),
        ({"generated": range(6)}, rx.FormatError, "generated"),
        ({"logprobs": [None] * 6}, rx.FormatError, "logprobs"),
        ({"generated": MASK, "logprobs": np.roll(LOGPROBS, -1)}, rx.RoutingError, "logprobs"),
        ({"generated": MASK, "logprobs": [np.nan] * 6}, rx.RoutingError, "logprobs"),
        ({"routing": R[:3]}, rx.AlignmentError, "routing"),
        ({"routing": R[:7], "on_missing": "fill"}, rx.AlignmentError, "routing"),
        ({"routing": R[:5] / 2}, rx.FormatError, "routing"),
        ({"on_missing": "ignore"}, rx.RoutingError, "on_missing"),
    ],
)
def test_values_that_do_not_fit_the_tokens_are_refused(given, error, field):
    with pytest.raises(error) as caught:
        Sample(**{"token_ids": range(6), "routing": None, **given})
    assert (type(caught.value), caught.value.field) == (error, field)


@pytest.mark.parametrize("routing", [R[:2], R[:2].tolist(), RoutedExperts.from_numpy(R[:3], padding=1)])
def test_routing_that_ends_early_is_filled_on_request(routing):
    assert_rows(Sample(range(6), routing, on_missing="fill").routing, np.concatenate([R[:2], np.full_like(R[:3], -1)]))
