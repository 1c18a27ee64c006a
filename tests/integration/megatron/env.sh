# Sourced from the repository's root, by the tests and benchmarks that need megatron-core.
source tests/integration/torch_env.sh
# On a CPU even where there is a GPU: on_cpu.py stands in for CUDA, and the ranks talk through gloo.
export TORCHDYNAMO_DISABLE=1 OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES=

find_python_3_12() {
    local python
    for python in ${PYTHON_3_12:-} python3.12 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12*/bin/python; do
        "$python" --version >/dev/null 2>&1 && echo "$python" && return
    done
    echo "megatron-core 0.21.0 needs Python 3.12: set PYTHON_3_12 to one" >&2
    return 1
}

# with_megatron VERSION WHEEL ARGUMENTS...: runs Python in a network namespace that has only loopback (Linux).
with_megatron() (
    packages=("megatron-core==$1")
    if [ "$1" != 0.16.1 ]; then
        PYTHON=$(find_python_3_12)
        TORCH_VENV=$TORCH_VENV-3.12
        packages+=(triton==3.9.0) # imported, but never run
    fi
    prepare_torch_venv "$2"
    # In a folder of its own, Megatron leaves the torch environment as it is.
    megatron=$PWD/.venvs/megatron-core-$1
    [ -d "$megatron" ] || "$TORCH_VENV/bin/python" -m pip install --quiet --no-deps --target "$megatron" "${packages[@]}"

    export PYTHONPATH=$megatron:$PWD/tests/integration/megatron${PYTHONPATH:+:$PYTHONPATH} PATH=$PATH:/usr/sbin:/sbin
    isolate=(unshare --net)
    [ "$(id -u)" = 0 ] || isolate+=(--map-root-user)
    "${isolate[@]}" sh -c 'ip link set lo up && exec "$@"' - "$TORCH_VENV/bin/python" "${@:3}"
)
