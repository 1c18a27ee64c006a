"""Ids of a model with more than 256 experts that were cast to uint8 on their way."""

import numpy as np
import pytest

import routed_experts as rx
from wire import DATA, body, chat, prime, rows, vllm

LARGE = rx.MoeLayout(4, 8, 512)


@pytest.mark.parametrize("layout", [LARGE, rx.MoeLayout(48, 8, 288), rx.MoeLayout(4, 8, 384, [0])])
@pytest.mark.parametrize("form", [prime, vllm])
def test_they_are_refused_when_read(form, layout):
    payload = form(rows(19, layout))
    reply = body(chat(12, 8, payload))
    for read in (
        lambda: rx.decode(payload, layout=layout),
        lambda: rx.from_response(reply, layout=layout),
        lambda: rx.read([reply[:99], reply[99:]], layout=layout).sample(),
        lambda: rx.pack([rx.decode(payload, dtype="uint8")], [20], layout=layout),
    ):
        with pytest.raises(rx.InvalidRoutingError, match=f"uint8.*{layout.num_experts} experts"):
            read()


def test_bytes_that_can_be_right_pass():
    low = rows(2, rx.MoeLayout(4, 8, 256))
    uncaptured, one_token_repeated = np.zeros((500, 4, 8), int), np.repeat(low[:1], 500, axis=0)
    for ids in (low, uncaptured, one_token_repeated, low[:0]):
        assert np.array_equal(rx.decode(prime(ids), layout=LARGE), ids)
    assert len(rx.decode(prime(rows(500, rx.MoeLayout(4, 8, 256))), layout=rx.MoeLayout(4, 8, 257))) == 500


def test_a_layout_with_experts_to_spare_passes():
    ids = np.load(DATA / "routing" / "granite.npy")
    assert np.array_equal(rx.decode(vllm(ids), layout=rx.MoeLayout(24, 8, 1024)), ids)
