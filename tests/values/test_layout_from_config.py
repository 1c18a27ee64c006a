import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import routed_experts as rx
from routed_experts import MoeLayout

BASE = {"num_hidden_layers": 6, "num_experts_per_tok": 2}
HYBRID = {"n_routed_experts": 8, "num_experts_per_tok": 2}
MOE = {**BASE, "num_experts": 8}
CONFIGS = json.loads((Path(__file__).parents[1] / "data" / "model-configs.json").read_text(encoding="utf-8"))


def as_object(config):
    return SimpleNamespace(
        **{key: as_object(value) if isinstance(value, dict) else value for key, value in config.items()}
    )


@pytest.mark.parametrize("case", CONFIGS, ids=lambda case: f"{case['config']['model_type']}, {case['variant']}")
def test_every_family(case):
    expected = MoeLayout(**case["layout"])
    assert MoeLayout.from_config(case["config"]) == expected
    assert MoeLayout.from_config(as_object(case["config"])) == expected


@pytest.mark.parametrize(
    ("config", "dense"),
    [
        ({**BASE, "num_experts": 8, "decoder_sparse_step": 2, "mlp_only_layers": [3]}, [0, 2, 3, 4]),
        ({**BASE, "n_routed_experts": 8, "first_k_dense_replace": 3, "moe_layer_freq": 1}, [0, 1, 2]),
        ({**BASE, "n_routed_experts": 8, "mlp_layer_types": ["dense"] + ["sparse"] * 5}, [0]),
        ({**BASE, "num_local_experts": 8, "layer_types": ["sliding_attention", "full_attention"] * 3}, []),
        ({**BASE, "num_experts": 8, "expert_layer_period": 2, "expert_layer_offset": 1}, [0, 2, 4]),
        ({**BASE, "num_local_experts": 8, "moe_layers": [1, 3, 5]}, [0, 2, 4]),
        ({**HYBRID, "hybrid_override_pattern": "ME*E-E"}, [0, 2, 4]),
        ({**HYBRID, "layers_block_type": ["mamba", "moe", "attention", "moe", "mlp", "moe"]}, [0, 2, 4]),
        ({"num_hidden_layers": 99, "text_config": {**BASE, "num_experts": 8}}, []),
        ({**MOE, "model_type": "deepseek_v3"}, [0, 1, 2]),
        ({**MOE, "model_type": "deepseek_v3", "first_k_dense_replace": 0}, []),
        ({**MOE, "model_type": "flint", "mlp_only_layers": []}, []),
        ({**MOE, "model_type": "jamba"}, [0, 2, 4]),
        ({"model_type": "glm4v_moe", "text_config": MOE}, [0]),
        ({**MOE, "moe_layers_enum": "1, 2,5,"}, [0, 3, 4]),
        ({**MOE, "moe_layer_end_index": 0}, [1, 2, 3, 4, 5]),
        ({**MOE, "model_type": "ernie4_5_vl_moe", "num_experts": [8, 8], "moe_layer_end_index": [4, 3]}, [0, 5]),
        ({**MOE, "model_type": "dots3_note_text", "moe_layer_freq": [1, 1, 0, 1, 1, 1]}, [0, 2]),
        ({**MOE, "model_type": "longcat_flash", "num_layers": 6, "num_hidden_layers": 12, "zero_expert_num": 0}, []),
        ({**MOE, "num_hidden_layers": 4, "loop_config": {"core_start": 0, "core_end": 1, "num_passes": 3}}, []),
    ],
)
def test_from_config(config, dense, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    for source in (config, SimpleNamespace(**config), tmp_path, str(tmp_path / "config.json")):
        assert MoeLayout.from_config(source) == MoeLayout(6, 2, 8, dense)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (BASE, "no experts"),
        ({**BASE, "num_local_experts": 0}, "no experts"),
        ([], "no experts"),
        ({"num_experts": 8, "num_hidden_layers": 2}, "num_experts_per_tok"),
        ({**BASE, "num_experts": "8"}, "must be an integer"),
        ({**BASE, "num_experts": 8, "mlp_layer_types": ["dense"]}, "all 6 layers"),
        ({**MOE, "model_type": "doge"}, "is_moe is false"),
        ({**MOE, "model_type": "gemma4_text", "enable_moe_block": False}, "enable_moe_block is false"),
        ({**MOE, "model_type": "jamba", "num_experts": 1}, "no experts"),
        ({"model_type": "switch_transformers", "num_experts": 8}, "encoder-decoder"),
        ({**MOE, "num_experts_per_tok": [2, 2, 4, 2, 2, 2]}, "differs between layers"),
        ({**MOE, "moe_layers_enum": "1,two"}, "by their numbers"),
        ({**MOE, "model_type": "inkling2_loop_text"}, "cannot loop"),
        ({**MOE, "loop_num_passes": 10**9, "loop_layer_index_end": 6}, "at most"),
    ],
)
def test_bad_configs(config, message):
    with pytest.raises(rx.FormatError, match=message):
        MoeLayout.from_config(config)


@pytest.mark.parametrize(
    "arguments",
    [
        (0, 2, 8),
        (1, 9, 8),
        (1, 2, 40_000),
        (2, 2, 8, [2]),
        (2, 2, 8, [-1]),
        (1, 2, 8, [0]),
        (2, 2, 8, [], [2]),
        (2, 2, 8, [0], [1]),
        (3, 2, 8, [0], [0]),
    ],
)
def test_bad_layouts(arguments):
    with pytest.raises(rx.RoutingError):
        MoeLayout(*arguments)


def test_a_layout_is_a_plain_value():
    layout = MoeLayout(np.int64(3), 2, 8, np.array([1, 0, 1]))
    assert repr(layout) == "MoeLayout(layers=3, top_k=2, num_experts=8, dense_layers=(0, 1))"
    assert {layout} == {MoeLayout(3, 2, 8, [0, 1])}
