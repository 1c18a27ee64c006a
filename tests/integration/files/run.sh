#!/usr/bin/env bash
# Usage: run.sh WHEEL. Reads the wheel's Parquet files with Hugging Face's `datasets`, offline.
set -euo pipefail
wheel=$(realpath "$1")
cd "$(dirname "$0")/../../.."
venv=.venvs/files

[ -x $venv/bin/python ] || "${PYTHON:-python3}" -m venv $venv
$venv/bin/python -m pip install --quiet --no-compile datasets==5.2.0 pyarrow==27.0.0 pandas==3.1.2 pytest
$venv/bin/python -m pip install --quiet --force-reinstall --no-deps "$wheel"

HF_HUB_OFFLINE=1 HF_DATASETS_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 HF_UPDATE_DOWNLOAD_COUNTS=0 HF_HOME=$venv/cache \
    $venv/bin/pytest -q --noconftest -o "pythonpath=tests tests/files" tests/integration/files
