#!/usr/bin/env bash
# Usage: package.sh WHEEL [all]. Installs the wheel outside the checkout, and runs the command and the README's path there.
# "all" does the same with the sdist, the git URL and the extras, and runs the tests on a second Python.
set -euo pipefail
wheel=$(realpath "$1") suite=${2:-}
root=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYO3_PYTHON
export CARGO_TARGET_DIR=$scratch/target

run_main_job() {
    rm -rf venv out.npy
    "$1" -m venv venv
    venv/bin/python -m pip install --quiet "$2"
    echo "== $(venv/bin/python --version): ${2##*/}"
    venv/bin/routed-experts decode "$root/tests/data/replies/vllm_granite_chat.json" -o out.npy
    venv/bin/python - "$root/tests/data/replies/vllm_granite_chat.0.npy" <<'PYTHON'
import sys
import numpy as np
got = np.load("out.npy")
sys.exit(0 if got.dtype == np.int16 and np.array_equal(got[:-1], np.load(sys.argv[1])) else "wrong routing")
PYTHON
    venv/bin/python "$root/tests/integration/readme_path.py"
    [ "$suite" = all ] || return 0
    # The package is installed, so this adds only what its extras name. torch is large, and has an environment of its own.
    venv/bin/python -m pip install --quiet "routed-experts[parquet,plot]"
    venv/bin/python "$root/tests/integration/readme_path.py" parquet
    venv/bin/routed-experts inspect out.npy --plot load.png >/dev/null
}

python=${PYTHON:-python3}
run_main_job "$python" "$wheel"
[ "$suite" = all ] || exit 0

(cd "$root" && .venv/bin/maturin sdist --out "$scratch")
for requirement in "$scratch"/*.tar.gz "git+file://$root"; do
    run_main_job "$python" "$requirement"
done

# The wheel is abi3, so the whole suite must pass on another Python too.
for other in ${SECOND_PYTHON:-} python3.1{4,3,2,1} "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1{4,3,2,1}*/bin/python; do
    version=$("$other" --version 2>/dev/null) || continue
    [ "${version%.*}" != "$("$python" --version | cut -d. -f1,2)" ] || continue
    run_main_job "$other" "$wheel"
    venv/bin/python -m pip install --quiet "pip>=25.1"
    venv/bin/python -m pip install --quiet --group "$root/pyproject.toml:test"
    venv/bin/pytest -q -p no:cacheprovider --numprocesses 2 "$root/tests"
    exit
done
echo "No second Python version found: set SECOND_PYTHON to one" >&2
exit 1
