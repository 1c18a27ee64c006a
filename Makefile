# Every target sets up what it needs, given Python 3.11+ and Rust.
PYTHON ?= python3
BIN := .venv/bin
EXTENSION := python/routed_experts/_core.abi3.so
RUST_SOURCES := Cargo.toml Cargo.lock $(shell find rust -type f)
export PYTHON
export PYO3_PYTHON := $(CURDIR)/$(BIN)/python

.PHONY: demo test test-package test-integration lint format bench bench-verifiers replay fuzz valgrind wheel

demo: .venv/built
	mkdir -p build
	$(BIN)/routed-experts decode tests/data/replies/vllm_granite_chat.json -o build/routing.npy

test: .venv/built
	cargo test --locked -p routed-experts-core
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

bench: .venv/built
	mkdir -p build
	$(BIN)/pytest -q -c benches/pytest.ini benches --benchmark-json=build/bench.json
	$(BIN)/python benches/chart.py build/bench.json build/speed.png

bench-verifiers: wheel
	benches/verifiers/run.sh dist/*.whl

# torch is large, so CI leaves this out.
replay: wheel
	test -x .venvs/replay/bin/python || $(PYTHON) -m venv .venvs/replay
	.venvs/replay/bin/python -m pip install --quiet torch==2.16.0 transformers==5.27.1
	.venvs/replay/bin/python -m pip install --quiet --force-reinstall --no-deps dist/*.whl
	HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 .venvs/replay/bin/python examples/replay.py
	HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 .venvs/replay/bin/python tests/integration/hf_models.py

FUZZ_SECONDS ?= 300
FUZZ_TARGETS ?= npy_header envelopes body decode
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
