#!/usr/bin/env bash
# Usage: example.sh WHEEL. Runs examples/trl_grpo.py, which writes build/trl-gap.png.
set -euo pipefail
wheel=$(realpath "${1:?usage: example.sh WHEEL}")
cd "$(dirname "$0")/../../.."
source tests/integration/trl/env.sh
prepare_torch_venv "$wheel"
use_trl "$TRL_NEWEST"
mkdir -p build
"$TORCH_VENV/bin/python" examples/trl_grpo.py build/trl-gap.png
