"""Runs training_run.py on eight processes, and checks the routing that all their routers used."""

import json
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from training_run import LAYOUT, MICRO_BATCHES, RANKS

# Each token but a sample's last, at each router, on exactly one rank.
ROUTINGS = sum(length - 1 for lengths in MICRO_BATCHES for length in lengths) * len(LAYOUT.moe_layers)
ALL_RIGHT = {"forward right": 2 * ROUTINGS, "recompute right": ROUTINGS}


@pytest.fixture(scope="module")
def counts(tmp_path_factory):
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    assert not routes, "run this in a network namespace without routes, as run.sh does"
    folder, totals = tmp_path_factory.mktemp("ranks"), defaultdict(Counter)
    program = f"import torch_compat, training_run; training_run.main({str(folder)!r})"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=600)
    for rank in range(RANKS):
        for scenario, found in json.loads((folder / f"{rank}.json").read_text()).items():
            totals[scenario].update(found)
    print(json.dumps(totals, indent=2))
    return totals


@pytest.mark.parametrize("scenario", ["verl", "slime", "padded rows", "virtual stages"])
def test_every_router_uses_its_tokens_experts(counts, scenario):
    assert counts[scenario] == ALL_RIGHT


def test_a_wrong_sharding_of_the_same_shape_misroutes_and_verify_sees_it(counts):
    found = counts["slime's sharding on verl's tokens"]
    assert found["forward wrong"] > ROUTINGS / 4
    assert found["recompute wrong"] > ROUTINGS / 8
    assert found["refused by verify"] > 0
    assert found["filler with too few experts"] == 0, "the shapes should be the same"


def test_without_backward_mode_only_the_recompute_is_wrong(counts):
    found = counts["left in forward mode"]
    assert found["forward right"] == ALL_RIGHT["forward right"]
    assert found["recompute wrong"] > ROUTINGS / 8
    assert found["refused by verify"] == 0
