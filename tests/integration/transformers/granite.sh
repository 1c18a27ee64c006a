#!/usr/bin/env bash
# Usage: granite.sh WHEEL. Runs the example on the real Granite 3.1 MoE, a 2.7 GB download, and measures what replay does.
set -euo pipefail
wheel=$(realpath "${1:?usage: granite.sh WHEEL}")
cd "$(dirname "$0")/../../.."
source tests/integration/torch_env.sh
prepare_torch_venv "$wheel"

export HF_HUB_OFFLINE=0 HF_HUB_DISABLE_PROGRESS_BARS=1
"$TORCH_VENV/bin/python" examples/replay.py
"$TORCH_VENV/bin/python" tests/integration/transformers/granite.py
