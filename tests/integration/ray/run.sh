#!/usr/bin/env bash
# Usage: run.sh WHEEL. Tests the wheel on Ray, in a network namespace that has only loopback (Linux).
set -euo pipefail
wheel=$(realpath "$1")
cd "$(dirname "$0")/../../.."
venv=.venvs/ray

[ -x $venv/bin/python ] || "${PYTHON:-python3}" -m venv $venv
$venv/bin/python -m pip install --quiet "ray[data]==2.61.0" pyarrow==27.0.0 pandas==3.1.2 numpy pytest
$venv/bin/python -m pip install --quiet --force-reinstall --no-deps "$wheel"

isolate=(unshare --net)
[ "$(id -u)" = 0 ] || isolate+=(--map-root-user)
PATH=$PATH:/usr/sbin:/sbin "${isolate[@]}" sh -c "ip link set lo up && exec $venv/bin/pytest -q --noconftest tests/integration/ray"
