#!/usr/bin/env bash
# Usage: arm.sh [PYTEST ARGUMENTS]. Builds the aarch64 wheel on x86-64 Debian or Ubuntu, and runs the Python tests on it
# under QEMU. Emulation shows that the results are right on Arm. It says nothing about speed.
#
# Three kinds of test are left out:
# - Files with "memory" in their name. They cap or measure the memory of their process, but QEMU ignores the cap, and
#   the measurement would be of QEMU.
# - Tests with "forked" in their name. QEMU itself crashes in a child that was forked while other threads ran.
# - Tests marked `native`, which emulation cannot run or makes far too slow.
set -euo pipefail
cd "$(dirname "$0")/../../.."
source tests/integration/platforms/toolchain.sh
arm=$PWD/.venvs/arm
# Hypothesis parses the source of every module outside a folder of this name, which takes minutes under emulation.
packages=$arm/site-packages

install_compiler_and_emulator() {
    command -v aarch64-linux-gnu-gcc >/dev/null && command -v qemu-aarch64 >/dev/null && return
    local apt=(apt-get -qq)
    [ "$(id -u)" = 0 ] || apt=(sudo "${apt[@]}")
    "${apt[@]}" update
    "${apt[@]}" install --yes --no-install-recommends gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user >/dev/null
}

# Unpacks the distribution's arm64 Python into a folder. apt keeps its state there too, so the machine's is untouched.
install_python() {
    [ -x "$arm/python" ] && return
    mkdir -p "$arm"/apt/{lists,archives}/partial "$arm/root"
    touch "$arm/apt/status"
    local apt=(
        apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
        -o Dir::State="$arm/apt" -o Dir::State::status="$arm/apt/status" -o Dir::Cache="$arm/apt"
    )
    "${apt[@]}" update
    "${apt[@]}" install --yes --download-only --no-install-recommends python3 libstdc++6
    for package in "$arm"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$arm/root"; done
    rm -r "$arm/apt"
    # Compiling the standard library under emulation is slow. If the machine's Python is another version, this is unused.
    "${PYTHON:-python3}" -m compileall -qq "$arm"/root/usr/lib/python3.* || true

    # `-0` makes this script the emulated Python's sys.executable, so the processes that tests start are emulated too.
    cat >"$arm/python" <<WRAPPER
#!/bin/sh
export PYTHONHOME="$arm/root/usr" PYTHONNOUSERSITE=1 PYTHONPATH="$arm/wheel:$packages\${PYTHONPATH:+:\$PYTHONPATH}"
exec qemu-aarch64 -cpu neoverse-n1 -L "$arm/root" -0 "\$0" "$arm/root/usr/bin/python3" "\$@"
WRAPPER
    chmod +x "$arm/python"
}

install_tools() {
    [ -x "$arm/tools/bin/maturin" ] && return
    "${PYTHON:-python3}" -m venv "$arm/tools"
    "$arm/tools/bin/python" -m pip install --quiet "pip>=25.1" "maturin>=1.9,<2"
}

# Usage: pip_install FOLDER REQUIREMENTS. The machine's own pip picks aarch64 wheels, which is much faster than emulating it.
pip_install() {
    local folder=$1 version platforms=()
    shift
    version=$("$arm/python" -c 'import sysconfig; print(sysconfig.get_python_version())')
    for glibc in $(seq 17 36); do platforms+=(--platform "manylinux_2_${glibc}_aarch64"); done
    rm -rf "$folder"
    "$arm/tools/bin/python" -m pip install --quiet --root-user-action ignore --target "$folder" --only-binary :all: \
        --python-version "$version" "${platforms[@]}" --platform manylinux2014_aarch64 "$@"
}

install_compiler_and_emulator
install_python
install_tools
if ! cmp --silent pyproject.toml "$packages/pyproject.toml"; then
    pip_install "$packages" --group test numpy
    cp pyproject.toml "$packages"
fi

rm -rf "$arm/dist"
env -u PYO3_PYTHON CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
    "$arm/tools/bin/maturin" build --quiet --release --target aarch64-unknown-linux-gnu --out "$arm/dist"
pip_install "$arm/wheel" --no-deps "$arm"/dist/*.whl

"$arm/python" -c 'import platform, routed_experts as rx; assert platform.machine() == "aarch64"; print(rx._core.__file__)'
OPENBLAS_NUM_THREADS=1 "$arm/python" -m pytest -q --numprocesses auto \
    --ignore-glob '*/test_*memory*.py' -k 'not forked' -m 'not native' "$@"
