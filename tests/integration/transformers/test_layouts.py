"""`MoeLayout.from_config` against the routers that transformers builds, and against its config classes."""

import copy
import json
import re
from pathlib import Path

import pytest
import torch
from families import FAMILIES, model_class, tiny_model
from training import random_tokens, run
from transformers import AutoConfig
from weight_rules import watching

from routed_experts import FormatError, MoeLayout

CASES = json.loads((Path(__file__).parents[2] / "data" / "model-configs.json").read_text(encoding="utf-8"))
SAVED = [case for case in CASES if case["variant"] == "saved"]
ENCODER_DECODERS = ["nllb_moe", "switch_transformers"]
DENSE_RULES = re.compile(r"dense|mlp_layer_types|mlp_only|moe_layer|expert_layer|sparse_step|loop_|zero_expert")


def name_of(case):
    return f"{case['config']['model_type']}, {case['variant']}"


def as_object(settings):
    settings = copy.deepcopy(settings)
    return AutoConfig.for_model(settings.pop("model_type"), **settings)


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_the_recorded_configs_as_objects_and_files(case, tmp_path):
    config = as_object(case["config"])
    (tmp_path / "config.json").write_text(config.to_json_string())
    for form in (config, config.to_dict(), tmp_path):
        assert MoeLayout.from_config(form) == MoeLayout(**case["layout"])


def without_rules(settings):
    kept = {key: value for key, value in settings.items() if not DENSE_RULES.search(key)}
    return {key: without_rules(value) if isinstance(value, dict) else value for key, value in kept.items()}


@pytest.mark.parametrize("case", SAVED, ids=name_of)
def test_a_setting_that_is_left_out_takes_its_classs_default(case):
    settings = without_rules(case["config"])
    assert MoeLayout.from_config(settings) == MoeLayout.from_config(as_object(settings))


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in ENCODER_DECODERS])
def test_the_layout_is_that_of_the_routers_that_run(family):
    model, visits = tiny_model(family), []
    stack = max(
        (m for name, m in model.named_modules() if name.endswith(("layers", "blocks")) and "vis" not in name),
        key=lambda layers: any("xpert" in name or "router" in name for name, _ in layers.named_modules()),
    )
    with torch.no_grad(), watching(model) as choices:
        for layer in stack:
            layer.register_forward_hook(lambda *_: visits.append(len(choices)))
        run(model, random_tokens(0))
    dense = [visit for visit, (before, after) in enumerate(zip([0, *visits], visits, strict=False)) if before == after]
    width = choices[0].logits.shape[-1] - (family == "zaya")  # its last output stands for no expert
    hashed = [layer for layer, module in enumerate(stack) if "HashRouter" in repr(module)]
    built = MoeLayout(len(visits), choices[0].experts.shape[-1], width, dense, hashed)
    assert MoeLayout.from_config(model.config) == MoeLayout.from_config(model.config.to_dict()) == built


@pytest.mark.parametrize("family", ENCODER_DECODERS)
def test_an_encoder_decoder_has_no_layout(family):
    with pytest.raises(FormatError, match="encoder-decoder"):
        MoeLayout.from_config(model_class(family).config_class())
