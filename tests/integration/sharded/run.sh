#!/usr/bin/env bash
# Usage: run.sh WHEEL [all]. Trains tiny models that are sharded over two CPU ranks, by hand and with TRL.
# By default it runs a few cases of FSDP. "all" adds the rest, DeepSpeed's ZeRO and transformers' expert parallelism.
set -euo pipefail
wheel=$(realpath "${1:?usage: run.sh WHEEL [all]}")
cd "$(dirname "$0")"
source ../trl/env.sh
prepare_torch_venv "$wheel"
use_trl "$TRL_NEWEST"
export CUDA_VISIBLE_DEVICES="" DS_ACCELERATOR=cpu DS_BUILD_OPS=0

cases=gate
if [ "${2:-}" = all ]; then
    cases=""
    use_overlay deepspeed pins.txt
fi
"$TORCH_VENV/bin/python" -m pytest -q -p no:cacheprovider -m "$cases"
