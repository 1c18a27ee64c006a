"""Checks `MoeLayout.from_config` against the routers that transformers builds. Needs torch; `make replay` runs it."""

import re
import sys
import tempfile

import torch
from transformers import AutoConfig, AutoModel

from routed_experts import MoeLayout

CASES = [
    ("qwen3_moe", {"num_hidden_layers": 8, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
    ("deepseek_v3", {}),
    ("glm4_moe", {}),
    ("mixtral", {}),
    ("gpt_oss", {}),
    ("granitemoe", {}),
    ("nemotron_h", {"hybrid_override_pattern": "MEM*E-E"}),
]


def built_layout(config):
    with torch.device("meta"):
        model = AutoModel.from_config(config)
    experts = {}
    for name, weight in model.named_parameters():
        if found := re.search(r"layers\.(\d+)\..*(gate|router|router\.layer)\.weight$", name):
            experts[int(found[1])] = weight.shape[0]
    (num_experts,) = set(experts.values())
    dense = set(range(len(model.layers))) - set(experts)
    return MoeLayout(len(model.layers), config.num_experts_per_tok, num_experts, dense)


def main():
    failures = 0
    for family, settings in CASES:
        config = AutoConfig.for_model(family, **settings)
        expected = built_layout(config)
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            agrees = all(MoeLayout.from_config(form) == expected for form in (config, config.to_dict(), folder))
        print(f"{family}: {expected} {'ok' if agrees else 'DIFFERS'}")
        failures += not agrees
    return failures


if __name__ == "__main__":
    sys.exit(main())
