# Sourced by what needs TRL. The packages lie in folders of their own, over the torch environment.
TRL_PINS=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)/pins.txt
source "$(dirname "$TRL_PINS")/../torch_env.sh"
TRL_OLDEST=1.11.0 TRL_NEWEST=1.20.0
export OMP_NUM_THREADS=1
# Compiling torch and transformers anew in each process would take longer than the tests.
unset PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX=$TORCH_VENV/pycache

# use_trl VERSION: puts that TRL on PYTHONPATH, for $TORCH_VENV/bin/python. Call prepare_torch_venv first.
use_trl() {
    local folder=$TORCH_VENV/overlays/trl-$1 python=$TORCH_VENV/bin/python
    if ! cmp -s "$TRL_PINS" "$folder/pins.txt"; then
        rm -rf "$folder"
        "$python" -m uv pip install --quiet --python "$python" --no-deps --target "$folder" -r "$TRL_PINS" "trl==$1"
        cp "$TRL_PINS" "$folder/pins.txt"
    fi
    export PYTHONPATH=$folder${PYTHONPATH:+:$PYTHONPATH}
}
