#!/usr/bin/env bash
# Usage: run.sh WHEEL. Tests replay and layouts on tiny models of every MoE family in transformers.
set -euo pipefail
wheel=$(realpath "${1:?usage: run.sh WHEEL}")
cd "$(dirname "$0")/../../.."
source tests/integration/torch_env.sh
prepare_torch_venv "$wheel"

# Two halves side by side, each on one thread.
tests=tests/integration/transformers
"$TORCH_VENV/bin/python" -m pytest -q -p no:cacheprovider $tests/test_families.py $tests/test_layouts.py &
families=$!
status=0
"$TORCH_VENV/bin/python" -m pytest -q -p no:cacheprovider $tests --ignore $tests/test_families.py \
    --ignore $tests/test_layouts.py || status=$?
"$TORCH_VENV/bin/python" tests/integration/readme_path.py torch parquet || status=$?
wait $families
exit $status
