#!/usr/bin/env bash
# Usage: run.sh WHEEL [all]. Trains tiny models with the newest TRL, on one rank and on two.
# "all" adds the oldest TRL, and runs more of the tests on two ranks.
set -euo pipefail
wheel=$(realpath "${1:?usage: run.sh WHEEL [all]}")
cd "$(dirname "$0")"
source env.sh
prepare_torch_venv "$wheel"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

if [ "${2:-}" = all ]; then
    versions="$TRL_NEWEST $TRL_OLDEST" on_two_ranks="test_policy_is_forced or test_a_server_with"
else
    versions=$TRL_NEWEST on_two_ranks="server-grpo or generate-rloo or through_the_server or summed or without_the_flag"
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
        run_tests
        run_rank 1 &
        run_rank 0 || status=$?
        wait $!
        exit "${status:-0}"
    )
done
