#!/usr/bin/env bash
# Usage: python.sh WHEEL SCRIPT [ARGUMENTS]. Runs a script with the wheel and the newest TRL.
set -euo pipefail
wheel=$(realpath "${1:?usage: python.sh WHEEL SCRIPT [ARGUMENTS]}")
source "$(dirname "$0")/env.sh"
prepare_torch_venv "$wheel"
use_trl "$TRL_NEWEST"
"$TORCH_VENV/bin/python" "${@:2}"
