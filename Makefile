# Every target sets up what it needs, given Python 3.11+ and Rust.
PYTHON ?= python3
BIN := .venv/bin
EXTENSION := python/routed_experts/_core.abi3.so
RUST_SOURCES := Cargo.toml Cargo.lock $(shell find rust -type f)
export PYTHON
export PYO3_PYTHON := $(CURDIR)/$(BIN)/python

.PHONY: demo test test-package test-integration test-verifiers test-arm check-platforms lint format
.PHONY: bench bench-verifiers bench-replay replay fuzz valgrind wheel

demo: .venv/built
	mkdir -p build
	$(BIN)/routed-experts decode tests/data/replies/vllm_granite_chat.json -o build/routing.npy

# Built for this processor, so that the tests of a vector kernel that it lacks show as ignored.
test: .venv/built
	RUSTFLAGS="-C target-cpu=native" cargo test --locked -p routed-experts-core
	$(BIN)/pytest -q

lint: .venv/built
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo fmt --manifest-path fuzz/Cargo.toml --check
	cargo clippy --locked --manifest-path fuzz/Cargo.toml -- -D warnings
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest routed_experts._core --allowlist tests/stubtest-allowlist.txt --ignore-unused-allowlist

format: .venv/tools
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	cargo fmt --all
	cargo fmt --manifest-path fuzz/Cargo.toml

test-package: wheel
	rm -f dist/*.tar.gz
	$(BIN)/maturin sdist --out dist
	tests/integration/package.sh dist/*.whl dist/*.tar.gz

test-integration: wheel
	tests/integration/verifiers/run.sh dist/*.whl
	tests/integration/ray/run.sh dist/*.whl
	tests/integration/files/run.sh dist/*.whl
	tests/integration/transformers/run.sh dist/*.whl
	tests/integration/megatron/run.sh dist/*.whl

test-verifiers: wheel
	tests/integration/verifiers/run.sh dist/*.whl all

test-arm: .venv/tools
	tests/integration/platforms/arm.sh

check-platforms:
	tests/integration/platforms/check.sh

bench: .venv/built
	mkdir -p build
	$(BIN)/pytest -q -c benches/pytest.ini benches --benchmark-json=build/bench.json
	$(BIN)/python benches/chart.py build/bench.json build/speed.png

bench-verifiers: wheel
	benches/verifiers/run.sh dist/*.whl

bench-replay: wheel
	benches/replay/run.sh dist/*.whl

# Downloads a model of 1.3 billion parameters, so CI leaves it out.
replay: wheel
	tests/integration/transformers/granite.sh dist/*.whl

FUZZ_SECONDS ?= 300
FUZZ_TARGETS ?= npy_header envelopes body logprobs decode pieces
# Without a sanitizer, cargo-fuzz runs on stable Rust.
fuzz:
	cargo fuzz --version || cargo install --locked cargo-fuzz
	for target in $(FUZZ_TARGETS); do \
		cargo fuzz run --sanitizer none $$target -- -max_total_time=$(FUZZ_SECONDS) -dict=fuzz/tokens.dict || exit; \
	done

valgrind: .venv/built
	$(BIN)/python tests/integration/valgrind.py

wheel: .venv/tools
	rm -f dist/*.whl
	$(BIN)/maturin build --release --out dist

.venv/tools: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --group dev
	touch $@

.venv/built: .venv/tools $(RUST_SOURCES) $(EXTENSION)
	VIRTUAL_ENV=$(CURDIR)/.venv $(BIN)/maturin develop --release --quiet
	touch $@

# No recipe: if the file has been cleaned away, that alone forces a build.
$(EXTENSION):
