# Sourced from the repository's root. Puts on the PATH a Rust that can compile for the other platforms.
# It comes from conda-forge, so the machine's own toolchain stays as it is. Needs micromamba.
rust_version=1.94.0
targets=(aarch64-unknown-linux-gnu aarch64-apple-darwin x86_64-pc-windows-msvc)
toolchain=$PWD/.venvs/cross-rust-$rust_version

if [ ! -e "$toolchain/ready" ]; then
    if ! command -v micromamba >/dev/null; then
        echo "micromamba is needed to install Rust for other platforms: see https://mamba.readthedocs.io" >&2
        exit 1
    fi
    packages=("rust=$rust_version")
    for target in "${targets[@]}"; do packages+=("rust-std-$target=$rust_version"); done
    rm -rf "$toolchain"
    # Without dependencies, because they are a whole C compiler, and the machine has its own.
    micromamba create --quiet --yes --prefix "$toolchain" --override-channels --channel conda-forge --no-deps \
        "${packages[@]}" "rust-std-x86_64-unknown-linux-gnu=$rust_version"
    touch "$toolchain/ready"
fi

export PATH=$toolchain/bin:$PATH
# Another compiler's output would evict the usual build from target/.
export CARGO_TARGET_DIR=$PWD/target/cross
