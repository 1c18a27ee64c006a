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
