#!/usr/bin/env bash
# Usage: run.sh WHEEL. Runs examples/agent_grpo.py against a mock server on loopback.
set -euo pipefail
wheel=$(realpath "${1:?usage: run.sh WHEEL}")
cd "$(dirname "$0")/../../.."
source tests/integration/torch_env.sh
prepare_torch_venv "$wheel"
OMP_NUM_THREADS=1 "$TORCH_VENV/bin/python" -m pytest -q -p no:cacheprovider --noconftest tests/integration/agent
