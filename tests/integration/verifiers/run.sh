#!/usr/bin/env bash
# Tests a wheel against each supported verifiers: first with our tests, then with upstream's own.
set -euo pipefail
wheel=$(realpath "${1:?usage: run.sh WHEEL}")
source "$(dirname "$0")/prepare.sh"

# upstream_tests PACKAGE PYTEST_ARGUMENT...: runs tests from the pinned version's sdist, with the drop-in installed.
upstream_tests() {
    local package=$1 version
    shift
    version=$(sed -n "s/^$package==//p" "$VENV/pins.txt")
    local sdist=$package-$version
    if [[ ! -d $VENV/$sdist/tests ]]; then
        "$VENV/bin/python" -m pip download --quiet --no-deps --no-binary "$package" --dest "$VENV" "$package==$version"
        # Without the sources, so that the tests import the installed package.
        tar -xzf "$VENV/$sdist.tar.gz" -C "$VENV" "$sdist/tests" "$sdist/pyproject.toml"
    fi
    echo "== $sdist: its own tests"
    (cd "$VENV/$sdist" && PYTHONPATH=$INTEGRATION/plugins "$VENV/bin/python" -m pytest -p install_drop_in "$@")
}

for version in 0.4.0 0.3.1; do
    prepare_venv "$version" "$wheel"
    echo "== verifiers $version"
    "$VENV/bin/python" -m pytest -q "$INTEGRATION"
    upstream_tests renderers -q tests/test_client.py
    if [[ $version == 0.4.0 ]]; then
        upstream_tests verifiers tests/v1/test_graph.py tests/v1/test_serve_delta.py
    else
        upstream_tests verifiers tests/v1/test_graph.py tests/test_trajectory_processing.py
    fi
done
