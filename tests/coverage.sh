#!/usr/bin/env bash
# Usage: coverage.sh WHEEL. Measures which Python lines the unit tests and the short replay tests reach.
set -euo pipefail
wheel=$(realpath "${1:?usage: coverage.sh WHEEL}")
cd "$(dirname "$0")/.."
source tests/integration/torch_env.sh
prepare_torch_venv "$wheel"
"$TORCH_VENV/bin/python" -m pip install --quiet "coverage==$(.venv/bin/python -c 'import coverage; print(coverage.__version__)')"
rm -rf build/coverage

# Every Python process that starts with this set measures itself.
export COVERAGE_PROCESS_START=$PWD/pyproject.toml COVERAGE_FILE=$PWD/build/coverage/data
# Tests marked `native` include those that cap a process's memory, which leaves no room for measuring.
.venv/bin/pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal -m "not native"
tests/integration/transformers/run.sh "$wheel"
unset COVERAGE_PROCESS_START

.venv/bin/coverage combine --quiet
.venv/bin/coverage html --quiet
.venv/bin/coverage report
