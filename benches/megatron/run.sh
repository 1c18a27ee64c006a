#!/usr/bin/env bash
# Usage: run.sh WHEEL. Times how long replay takes to prepare one Megatron rank's routing.
set -euo pipefail
wheel=$(realpath "${1:?usage: run.sh WHEEL}")
cd "$(dirname "$0")/../.."
source tests/integration/megatron/env.sh
PYTHONPATH=$PWD/benches with_megatron 0.16.1 "$wheel" -W ignore benches/megatron/prepare_cost.py
