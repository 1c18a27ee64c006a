#!/usr/bin/env bash
# Usage: run.sh WHEEL [all]. Tests the wheel on megatron-core 0.16.1, on a CPU. `all` runs more scenarios, and 0.21.0 too.
set -euo pipefail
wheel=$(realpath "${1:?usage: run.sh WHEEL [all]}")
cd "$(dirname "$0")/../../.."
source tests/integration/megatron/env.sh

if [ "${2:-}" = all ]; then
    for version in 0.16.1 0.21.0; do
        with_megatron $version "$wheel" -m pytest -q tests/integration/megatron
    done
else
    with_megatron 0.16.1 "$wheel" -m pytest -q tests/integration/megatron -m "not thorough"
fi
