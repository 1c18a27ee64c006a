#!/usr/bin/env bash
# Usage: run.sh WHEEL. Tests the wheel on megatron-core, on a CPU, in a network namespace that has only loopback (Linux).
set -euo pipefail
wheel=$(realpath "$1")
cd "$(dirname "$0")/../../.."
source tests/integration/torch_env.sh
prepare_torch_venv "$wheel"

# The newest release for Python 3.11. In a folder of its own, it leaves the torch environment as it is.
version=0.16.1
megatron=$PWD/.venvs/megatron-core-$version
[ -d "$megatron" ] || "$TORCH_VENV/bin/python" -m pip install --quiet --no-deps --target "$megatron" megatron-core==$version

export PYTHONPATH=$megatron:$PWD/examples:$PWD/tests/integration/megatron TORCHDYNAMO_DISABLE=1 OMP_NUM_THREADS=1
isolate=(unshare --net)
[ "$(id -u)" = 0 ] || isolate+=(--map-root-user)
PATH=$PATH:/usr/sbin:/sbin "${isolate[@]}" sh -c 'ip link set lo up && exec "$@"' - \
    "$TORCH_VENV/bin/python" -m pytest -q --noconftest -p torch_compat --disable-warnings tests/integration/megatron
