"""DeepSeek-V4's first layers look their experts up by token id. SGLang sends zeros for them, and vLLM real ids."""

import pickle

import numpy as np
import pytest

import routed_experts as rx
from wire import body, chat, rows, sglang, vllm

CONFIG = {"model_type": "deepseek_v4", "num_hidden_layers": 5, "n_routed_experts": 256, "num_experts_per_tok": 6}
LAYOUT = rx.MoeLayout.from_config(CONFIG)
IDS = rows(11, LAYOUT)


def sample_from(server):
    payload = vllm(IDS) if server == "vllm" else sglang(IDS * (np.arange(5) >= 3)[:, None])
    return rx.read(body(chat(8, 4, payload)), layout=LAYOUT).sample()


@pytest.mark.parametrize("server", ["sglang", "vllm"])
def test_a_reply_reads_checks_and_batches(server):
    sample = sample_from(server)
    assert rx.check(sample, LAYOUT) == rx.Report(1.0, [])
    part = rx.shard([sample], layout=LAYOUT, sharding=rx.Sharding())
    assert part.layers == (3, 4)
    assert np.array_equal(part.ids[:, part.mask], IDS[:, 3:].swapaxes(0, 1))
    for build in (rx.pack, rx.stack):
        batch = build([sample], layout=LAYOUT)
        assert np.array_equal(batch.ids[batch.mask][:, 3:], IDS[:, 3:])
    assert rx.expert_load(sample, LAYOUT).sum(axis=1).tolist() == [66 * (server == "vllm")] * 3 + [66] * 2


def test_the_two_servers_do_not_differ():
    found = rx.diff(sample_from("sglang"), sample_from("vllm"), layout=LAYOUT)
    assert (found.compared, found.changed_tokens, found.overlap) == (11, 0, 1)


def test_a_shard_holds_a_hash_layer_only_if_it_was_recorded():
    options = {"layout": LAYOUT, "sharding": rx.Sharding(), "layers": [2, 3]}
    part = rx.shard([sample_from("vllm")], **options)
    assert np.array_equal(part.ids[:, part.mask], IDS[:, 2:4].swapaxes(0, 1))
    with pytest.raises(rx.InvalidRoutingError, match=r"layer 2 .* hash layer"):
        rx.shard([sample_from("sglang")], **options)


@pytest.mark.parametrize("held", [(0, 1, 2, 3), (1, 2, 3), (2, 3)])
def test_columns_may_leave_out_dense_and_hash_layers(held):
    layout = rx.MoeLayout(4, 2, 8, dense_layers=[0], hash_layers=[1])
    ids = rows(5, layout)
    assert layout.layers_of(len(held)) == held
    part = rx.shard([ids[:, held]], [5], layout=layout, sharding=rx.Sharding())
    assert np.array_equal(part.ids, ids[:, 2:].swapaxes(0, 1))
    with pytest.raises(rx.AlignmentError):
        layout.layers_of(1)


def test_the_layout_keeps_them():
    assert pickle.loads(pickle.dumps(LAYOUT)) == LAYOUT != rx.MoeLayout(5, 6, 256)
    assert repr(LAYOUT).endswith("dense_layers=(), hash_layers=(0, 1, 2))")
    assert rx.MoeLayout.from_config({**CONFIG, "num_hash_layers": 0}).hash_layers == ()
