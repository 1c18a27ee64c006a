"""`sample`, on stand-ins for a branch. tests/integration/verifiers has the real ones."""

from types import SimpleNamespace

import numpy as np
import pytest

import wire
from routed_experts import AlignmentError, InvalidRoutingError, Sample, stack
from routed_experts.verifiers import sample


def branch(token_ids, rows):
    return SimpleNamespace(token_ids=token_ids, routed_experts=rows)


@pytest.mark.parametrize("as_ids", [list, np.array])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32"])
def test_the_last_row_is_filler(as_ids, dtype):
    rows = wire.rows(3).astype(dtype)[[0, 1, 2, 2]]
    made = sample(branch(as_ids([5, 6, 7, 8]), rows))
    assert made.token_ids.tolist() == [5, 6, 7, 8]
    wire.assert_rows(made.routing, rows, padding=1)
    assert not np.shares_memory(made.routing, rows)
    assert stack([made], layout=wire.SMALL).mask.tolist() == [[True, True, True, False]]


def test_a_branch_without_routing_or_tokens():
    assert sample(branch([5, 6], None)) == Sample([5, 6], None)
    assert len(sample(branch([], None))) == 0


def test_uint8_on_request():
    assert sample(branch([5, 6], wire.rows(2)), dtype="uint8").routing.dtype == "uint8"
    with pytest.raises(InvalidRoutingError):
        sample(branch([5, 6], wire.rows(2) + 256), dtype="uint8")


@pytest.mark.parametrize("rows", [2, 4])
def test_a_wrong_row_count(rows):
    with pytest.raises(AlignmentError):
        sample(branch([5, 6, 7], wire.rows(rows)))


def test_a_trace_is_not_a_branch():
    with pytest.raises(TypeError, match=r"trace\.branches"):
        sample(SimpleNamespace(branches=[]))
