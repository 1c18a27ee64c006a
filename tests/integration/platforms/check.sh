#!/usr/bin/env bash
# Type-checks the Rust code, tests included, for macOS and Windows from x86-64 Linux. Nothing is linked or run.
set -euo pipefail
cd "$(dirname "$0")/../../.."
source tests/integration/platforms/toolchain.sh

# The stable ABI needs no interpreter of the target's.
unset PYO3_PYTHON
export PYO3_NO_PYTHON=1 PYO3_BUILD_EXTENSION_MODULE=1
# Code that only one platform uses shows up elsewhere as a warning.
export RUSTFLAGS="-D warnings"

for target in aarch64-apple-darwin x86_64-pc-windows-msvc; do
    cargo check --quiet --locked --workspace --all-targets --target $target
    echo "$target: compiles"
done
