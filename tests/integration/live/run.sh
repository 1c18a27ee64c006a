#!/usr/bin/env bash
# Usage: run.sh WHEEL [PYTEST ARGUMENTS]. Runs the documented recipes against a real vLLM, on a CPU with a tiny model.
set -euo pipefail
wheel=$(realpath "${1:?usage: run.sh WHEEL [PYTEST ARGUMENTS]}")
cd "$(dirname "$0")"
source ../trl/env.sh
prepare_torch_venv "$wheel"
use_trl "$TRL_NEWEST"
use_overlay vllm pins.txt
export PYTHONPATH=$PWD/plugin:$PYTHONPATH

LIVE_SCRATCH=$(mktemp -d)
trap 'rm -rf "$LIVE_SCRATCH"' EXIT
export LIVE_SCRATCH GROUND_TRUTH=$LIVE_SCRATCH/ground_truth.jsonl
export VLLM_CACHE_ROOT=$LIVE_SCRATCH VLLM_CONFIG_ROOT=$LIVE_SCRATCH
# By default vLLM reports its use, and finds its own address by opening a socket towards a public one.
export VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 VLLM_LOOPBACK_IP=127.0.0.1
export NO_PROXY=127.0.0.1 no_proxy=127.0.0.1
# Nothing listens here. Without these, a colocated TRL looks for a free port on every address.
export MASTER_ADDR=127.0.0.1 MASTER_PORT=29500
# TRL needs the server's development routes.
export VLLM_SERVER_DEV_MODE=1

"$TORCH_VENV/bin/python" -m pytest -q -p no:cacheprovider "${@:2}"
