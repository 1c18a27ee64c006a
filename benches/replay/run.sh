#!/usr/bin/env bash
# Usage: run.sh WHEEL. Times a training step with and without replay.
set -euo pipefail
wheel=$(realpath "${1:?usage: run.sh WHEEL}")
cd "$(dirname "$0")/../.."
source tests/integration/torch_env.sh
prepare_torch_venv "$wheel"
"$TORCH_VENV/bin/python" benches/replay/step_cost.py
