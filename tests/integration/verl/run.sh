#!/usr/bin/env bash
# Usage: run.sh WHEEL [all]. Trains a tiny model with verl's FSDP engine on two CPU ranks, without Ray.
# By default it runs a few cases. "all" runs every one.
set -euo pipefail
wheel=$(realpath "${1:?usage: run.sh WHEEL [all]}")
cd "$(dirname "$0")"
source ../torch_env.sh
source ../overlay.sh
prepare_torch_venv "$wheel"
use_overlay verl pins.txt
# The torch environment's huggingface-hub names a pytest plugin that the overlay's older one lacks.
export CUDA_VISIBLE_DEVICES="" PYTEST_DISABLE_PLUGIN_AUTOLOAD=1

cases=gate
[ "${2:-}" != all ] || cases=""
"$TORCH_VENV/bin/python" -m pytest -q -p no:cacheprovider -m "$cases"
