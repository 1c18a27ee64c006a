"""The prompt that a caller gives is read the same in any container, or refused with the place of the fault."""

import numpy as np
import pytest

import routed_experts as rx

REPLY = rx.read({"output_ids": [9], "meta_info": {"prompt_tokens": 3}})
IDS = [0, 256, 2**31 - 1]


@pytest.mark.parametrize(
    "prompt",
    [
        IDS,
        tuple(IDS),
        list(np.array(IDS)),
        *(np.array(IDS, dtype) for dtype in ("<i4", ">i4", "<i8", ">i8", "<u4")),
        np.repeat(IDS, 2)[::2],
    ],
)
def test_any_flat_container_of_integers(prompt):
    assert REPLY.sample(prompt_token_ids=prompt).token_ids.tolist() == [*IDS, 9]


@pytest.mark.parametrize("container", [list, np.array])
@pytest.mark.parametrize("wrong", [-1, 2**31, 2**32 + 5, 0.5])
def test_an_id_that_int32_cannot_hold_is_not_wrapped(container, wrong):
    with pytest.raises(rx.FormatError, match="prompt_token_ids"):
        REPLY.sample(prompt_token_ids=container([1, wrong, 3]))
