#!/usr/bin/env bash
# Usage: run.sh WHEEL. Times a step of TRL's GRPO with and without replay.
set -euo pipefail
wheel=$(realpath "${1:?usage: run.sh WHEEL}")
cd "$(dirname "$0")/../.."
source tests/integration/trl/env.sh
prepare_torch_venv "$wheel"
use_trl "$TRL_NEWEST"
PYTHONPATH=examples:$PYTHONPATH "$TORCH_VENV/bin/python" benches/trl/step_cost.py
