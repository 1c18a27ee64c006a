#!/usr/bin/env bash
# Measures what routing costs in verifiers 0.4.0, with and without the drop-in from this wheel.
set -euo pipefail
wheel=$(realpath "${1:?usage: run.sh WHEEL [--rounds N]}")
here=$(cd "$(dirname "$0")" && pwd)
source "$here/../../tests/integration/verifiers/prepare.sh"

prepare_venv 0.4.0 "$wheel"
PYTHONPATH=$INTEGRATION:$INTEGRATION/../.. "$VENV/bin/python" "$here/routing_cost.py" "${@:2}"
