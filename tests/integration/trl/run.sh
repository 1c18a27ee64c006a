#!/usr/bin/env bash
# Usage: run.sh WHEEL [all]. Trains tiny models with TRL, on one rank and on two.
# By default it runs a few tests on the newest TRL. "all" runs every test, also on the oldest.
set -euo pipefail
wheel=$(realpath "${1:?usage: run.sh WHEEL [all]}")
cd "$(dirname "$0")"
source env.sh
prepare_torch_venv "$wheel"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

if [ "${2:-}" = all ]; then
    versions="$TRL_NEWEST $TRL_OLDEST" on_one_rank="" on_two_ranks="test_policy_is_forced or test_a_server_with or images_are or tensor_parallelism"
else
    versions=$TRL_NEWEST on_two_ranks="server-rloo or without_the_flag"
    on_one_rank="test_example or generate-grpo or lora and grpo or masked or test_a_rollout_func or through_the_server or colocated or out_of_order"
fi

run_tests() { "$TORCH_VENV/bin/python" -m pytest -q -p no:cacheprovider "$@"; }

# The ranks run the same tests in step, and meet through a file.
run_rank() {
    RENDEZVOUS=$scratch/$version RANK=$1 LOCAL_RANK=$1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 \
        run_tests -x -k "$on_two_ranks"
}

for version in $versions; do
    (
        use_trl "$version"
        run_tests -k "$on_one_rank"
        run_rank 1 &
        run_rank 0 || status=$?
        wait $!
        exit "${status:-0}"
    )
done
