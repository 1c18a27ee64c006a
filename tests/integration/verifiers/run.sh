#!/usr/bin/env bash
# Tests a wheel against versions of verifiers: first with our tests, then with upstream's own.
# Each file in pins/ is a version. With none named, this runs the oldest and the newest.
set -euo pipefail
wheel=$(realpath "${1:?usage: run.sh WHEEL [all | VERSION...]}")
source "$(dirname "$0")/prepare.sh"

case ${2:-ci} in
    ci) versions=(0.2.0 0.4.1.dev86) ;;
    all) mapfile -t versions < <(basename --suffix .txt "$INTEGRATION"/pins/*.txt) ;;
    *) versions=("${@:2}") ;;
esac

# upstream_tests PACKAGE FILE...: runs those of the files that the pinned version's sdist has, with the drop-in installed.
upstream_tests() {
    local package=$1 version file files=()
    version=$(sed -n "s/^$package==//p" "$VENV/pins.txt")
    local sdist=$package-$version
    if [[ ! -d $VENV/$sdist/tests ]]; then
        "$INSTALLER/bin/python" -m pip download --quiet --no-deps --no-binary "$package" --dest "$VENV" "$package==$version"
        # Without the sources, so that the tests import the installed package.
        tar -xzf "$VENV/$sdist.tar.gz" -C "$VENV" "$sdist/tests" "$sdist/pyproject.toml"
    fi
    for file in "${@:2}"; do
        [[ ! -f $VENV/$sdist/$file ]] || files+=("$file")
    done
    echo "== $sdist: its own tests"
    (cd "$VENV/$sdist" && PYTHONPATH=$INTEGRATION/plugins${PYTHONPATH:+:$PYTHONPATH} \
        "$VENV/bin/python" -m pytest -q -p install_drop_in "${files[@]:?none of the files is in $sdist}")
}

test_version() {
    VENV=$VENVS/verifiers-$1
    echo "== verifiers $1"
    "$VENV/bin/python" -m pytest -q --basetemp "$VENV/tmp" -o cache_dir="$VENV/cache" "$INTEGRATION"
    upstream_tests renderers tests/test_client.py
    upstream_tests verifiers tests/{v1,unit}/test_graph.py tests/v1/test_serve_delta.py tests/unit/serve/test_delta.py \
        tests/test_trajectory_processing.py
}

for version in "${versions[@]}"; do
    prepare_venv "$version" "$wheel"
done

# Two at a time. Each version prints its output whole, when it ends.
export INTEGRATION VENVS INSTALLER
export -f upstream_tests test_version
printf '%s\n' "${versions[@]}" | xargs --max-procs 2 -I {} \
    bash -c 'output=$(bash -euo pipefail -c "test_version $0" 2>&1); status=$?; echo "$output"; exit $status' {}
