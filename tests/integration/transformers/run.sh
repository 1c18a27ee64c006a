#!/usr/bin/env bash
# Usage: run.sh WHEEL [all]. Tests replay on tiny models, on a GPU if there is one. With "all": also every MoE family in
# transformers, torch.compile, two ranks, and the oldest torch and transformers that replay supports.
set -euo pipefail
wheel=$(realpath "${1:?usage: run.sh WHEEL [all]}")
cd "$(dirname "$0")/../../.."
source tests/integration/torch_env.sh
prepare_torch_venv "$wheel"
export OMP_NUM_THREADS=1

# run_tests NAME...: the files test_NAME.py, in $TORCH_VENV.
run_tests() {
    local names=("${@/#/tests/integration/transformers/test_}")
    "$TORCH_VENV/bin/python" -m pytest -q -p no:cacheprovider "${names[@]/%/.py}"
}

first_half() {
    run_tests samples force loops wrappers metrics replay_docs torch_files || return
    [[ ${1:-} != all ]] || run_tests families layouts
}

second_half() {
    run_tests readme_loop checkpointing guard plain_models || return
    [[ ${1:-} == all ]] || return 0
    run_tests compile distributed || return
    TORCH_VENV=$TORCH_VENV-floor TORCH_PINS=${TORCH_PINS%_pins.txt}_floor_pins.txt
    prepare_torch_venv "$wheel"
    run_tests samples guard checkpointing loops wrappers metrics distributed
}

first_half "${2:-}" &
first=$!
second_half "${2:-}" &
second=$!
status=0
wait $first || status=$?
wait $second || status=$?
exit $status
