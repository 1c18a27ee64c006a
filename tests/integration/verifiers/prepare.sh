# Sourced by the integration tests and the benchmark.
INTEGRATION=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
VENVS=$(cd "$INTEGRATION/../../.." && pwd)/.venvs

# One tokenizer is fetched from Hugging Face. All other traffic stays on loopback.
export HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_IMPLICIT_TOKEN=1 HF_HUB_DISABLE_UPDATE_CHECK=1 DO_NOT_TRACK=1
export OPENAI_AGENTS_DISABLE_TRACING=1 PIP_DISABLE_PIP_VERSION_CHECK=1
export TRANSFORMERS_VERBOSITY=error TOKENIZERS_PARALLELISM=false

# prepare_venv VERSION WHEEL: sets VENV to an environment with that verifiers and that wheel.
prepare_venv() {
    local pins=$INTEGRATION/pins/$1.txt
    VENV=$VENVS/verifiers-$1
    if ! cmp -s "$pins" "$VENV/pins.txt"; then
        "${PYTHON:-python3}" -m venv --clear "$VENV"
        "$VENV/bin/python" -m pip install --quiet --no-deps --requirement "$pins"
        cp "$pins" "$VENV/pins.txt"
    fi
    "$VENV/bin/python" -m pip install --quiet --no-deps --force-reinstall "$2"
}
