# Sourced by the integration tests and the benchmark.
INTEGRATION=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
VENVS=$(cd "$INTEGRATION/../../.." && pwd)/.venvs
INSTALLER=$VENVS/verifiers-installer

# One tokenizer is fetched from Hugging Face. All other traffic stays on loopback.
export HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_IMPLICIT_TOKEN=1 HF_HUB_DISABLE_UPDATE_CHECK=1 DO_NOT_TRACK=1
export OPENAI_AGENTS_DISABLE_TRACING=1 PIP_DISABLE_PIP_VERSION_CHECK=1
export TRANSFORMERS_VERBOSITY=error TOKENIZERS_PARALLELISM=false
# uv compiles nothing, so without this every process would compile transformers and verifiers again.
unset PYTHONDONTWRITEBYTECODE

# prepare_venv NAME WHEEL: sets VENV to an environment with the packages of pins/NAME.txt and that wheel.
prepare_venv() {
    local pins=$INTEGRATION/pins/$1.txt uv=$INSTALLER/bin/uv
    VENV=$VENVS/verifiers-$1
    # The environments have most packages in common, and uv fetches and stores each only once.
    if [[ ! -x $uv ]]; then
        "${PYTHON:-python3}" -m venv --clear "$INSTALLER"
        "$INSTALLER/bin/python" -m pip install --quiet uv==0.13.15
    fi
    if ! cmp -s "$pins" "$VENV/pins.txt"; then
        "${PYTHON:-python3}" -m venv --clear --without-pip "$VENV"
        "$uv" pip install --quiet --python "$VENV" --no-deps --requirement "$pins"
        cp "$pins" "$VENV/pins.txt"
    fi
    "$uv" pip install --quiet --python "$VENV" --no-deps --reinstall "$2"
}
