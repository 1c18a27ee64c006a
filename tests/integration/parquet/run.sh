#!/usr/bin/env bash
# Usage: run.sh WHEEL [all]. Reads the wheel's Parquet files with polars, DuckDB and Hugging Face's `datasets`, offline.
# "all" adds the tests of files on the oldest pyarrow and numpy that the package allows.
set -euo pipefail
wheel=$(realpath "${1:?usage: run.sh WHEEL [all]}")
cd "$(dirname "$0")/../../.."
source tests/integration/torch_env.sh
prepare_torch_venv "$wheel" # for `with_format("torch")`
python=$TORCH_VENV/bin/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# with_packages FOLDER REQUIREMENT...: puts them ahead of the environment's own.
with_packages() {
    export PYTHONPATH=$PWD/.venvs/$1
    "$python" -m uv pip install --quiet --python "$python" --target "$PYTHONPATH" "${@:2}"
}

with_packages files-newest --constraint "$TORCH_PINS" \
    datasets==5.2.0 duckdb==2.0.1 pandas==3.1.2 polars==2.2.0 pyarrow==27.0.0
HF_DATASETS_OFFLINE=1 HF_UPDATE_DOWNLOAD_COUNTS=0 HF_HOME=$scratch \
    "$python" -m pytest -q --noconftest -o "pythonpath=tests tests/parquet" tests/integration/parquet

if [ "${2:-}" = all ]; then
    with_packages files-oldest hypothesis==6.179.0 numpy==1.26.4 pandas==2.2.3 pyarrow==16.1.0
    "$python" -m pytest -q tests/parquet
fi
