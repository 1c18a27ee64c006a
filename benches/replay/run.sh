#!/usr/bin/env bash
# Usage: run.sh WHEEL. Times a training step with and without replay, and what entering force costs.
set -euo pipefail
wheel=$(realpath "${1:?usage: run.sh WHEEL}")
cd "$(dirname "$0")/../.."
source tests/integration/torch_env.sh
prepare_torch_venv "$wheel"
for benchmark in step_cost entry_cost shared_group; do
    "$TORCH_VENV/bin/python" benches/replay/$benchmark.py
done
