# Sourced after torch_env.sh. Packages that not every test needs lie in folders of their own, over the torch environment.
export OMP_NUM_THREADS=1
# Compiling torch and transformers anew in each process would take longer than the tests.
unset PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX=$TORCH_VENV/pycache

# use_overlay NAME PINS [REQUIREMENT...]: puts those packages on PYTHONPATH. Call prepare_torch_venv first.
use_overlay() {
    local folder=$TORCH_VENV/overlays/$1 python=$TORCH_VENV/bin/python
    if ! cmp -s "$2" "$folder/pins.txt"; then
        rm -rf "$folder"
        "$python" -m uv pip install --quiet --python "$python" --no-deps --target "$folder" --requirement "$2" "${@:3}"
        cp "$2" "$folder/pins.txt"
    fi
    export PYTHONPATH=$folder${PYTHONPATH:+:$PYTHONPATH}
}
