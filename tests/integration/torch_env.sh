# Sourced by the tests and benchmarks that need torch.
TORCH_PINS=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)/torch_pins.txt
TORCH_VENV=${TORCH_VENV:-$(cd "$(dirname "$TORCH_PINS")/../.." && pwd)/.venvs/torch}

# Nothing goes to the network, unless a script that downloads a model sets HF_HUB_OFFLINE=0.
export HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_IMPLICIT_TOKEN=1 HF_HUB_DISABLE_UPDATE_CHECK=1
export DO_NOT_TRACK=1 PIP_DISABLE_PIP_VERSION_CHECK=1 TRANSFORMERS_VERBOSITY=error TOKENIZERS_PARALLELISM=false
export GLOO_SOCKET_IFNAME=lo

# prepare_torch_venv WHEEL: makes $TORCH_VENV hold the pinned packages and that wheel.
prepare_torch_venv() {
    local python=$TORCH_VENV/bin/python
    if ! cmp -s "$TORCH_PINS" "$TORCH_VENV/pins.txt"; then
        "${PYTHON:-python3}" -m venv --clear "$TORCH_VENV"
        # PyPI's torch does not import without its CUDA libraries, 5 GB in all. uv fetches them side by side.
        "$python" -m pip install --quiet uv==0.13.15
        "$python" -m uv pip install --quiet --python "$python" --no-deps --requirement "$TORCH_PINS"
        cp "$TORCH_PINS" "$TORCH_VENV/pins.txt"
    fi
    "$python" -m pip install --quiet --no-deps --force-reinstall "$1"
}
