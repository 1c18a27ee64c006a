# Every target sets up what it needs, given Python 3.11+ and Rust.
PYTHON ?= python3
BIN := .venv/bin
EXTENSION := python/routed_experts/_core.abi3.so
RUST_SOURCES := Cargo.toml Cargo.lock $(shell find rust -type f)
ADAPTER_SOURCES := $(wildcard $(patsubst %,python/routed_experts/%/*.py,_replay torch megatron trl verl))
INTEGRATION := tests/integration
# Set to "all" for the long form of each integration suite.
SUITE ?=
export PYTHON
export PYO3_PYTHON := $(CURDIR)/$(BIN)/python

.PHONY: demo trl-example test test-replay test-live coverage lint lint-replay format wheel gate release-check
.PHONY: test-install test-verifiers test-trainers test-data-tools test-arm check-platforms fuzz valgrind
.PHONY: bench bench-verifiers bench-replay replay

demo: .venv/built
	$(BIN)/python examples/read_reply.py tests/data/logprobs/vllm_granite_chat.json

# Built for this processor, so that the tests of a vector kernel that it lacks show as ignored.
test: .venv/built
	RUSTFLAGS="-C target-cpu=native" cargo test --quiet --locked -p routed-experts-core
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal

# Replay on tiny transformers models, on the GPU if there is one. The first run installs torch, about 5 GB.
test-replay: wheel
	$(INTEGRATION)/transformers/run.sh dist/*.whl $(SUITE)

# The README's example, the recipes and the examples, against a real vLLM server on the CPU.
test-live: wheel
	$(INTEGRATION)/live/run.sh dist/*.whl

# Which lines of the Python `test` and `test-replay` reach. The report is in build/coverage/html.
coverage: wheel
	tests/coverage.sh dist/*.whl

lint: .venv/built
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	cargo fmt --all --check
	cargo clippy --quiet --locked --workspace --all-targets -- -D warnings
	cargo fmt --manifest-path fuzz/Cargo.toml --check
	cargo clippy --quiet --locked --manifest-path fuzz/Cargo.toml --target-dir target -- -D warnings
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest routed_experts._core --allowlist tests/stubtest-allowlist.txt --ignore-unused-allowlist

# Type-checks the adapters against torch's own types.
lint-replay: wheel
	bash -c 'source $(INTEGRATION)/torch_env.sh && prepare_torch_venv dist/*.whl'
	$(BIN)/mypy --python-executable .venvs/torch/bin/python --cache-dir .mypy_cache/torch $(ADAPTER_SOURCES)

format: .venv/tools
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	cargo fmt --all
	cargo fmt --manifest-path fuzz/Cargo.toml

gate: test-trainers test-verifiers lint demo test-install

release-check:
	$(MAKE) test
	$(MAKE) SUITE=all FUZZ_SECONDS=20 gate test-live test-data-tools check-platforms test-arm fuzz

test-install: wheel
	$(INTEGRATION)/package.sh dist/*.whl $(SUITE)

test-verifiers: wheel
	$(INTEGRATION)/verifiers/run.sh dist/*.whl $(SUITE)

# One after the other, because they share an environment.
test-trainers: test-replay
	$(MAKE) lint-replay --assume-old=wheel
	$(INTEGRATION)/megatron/run.sh dist/*.whl $(SUITE)
	$(INTEGRATION)/trl/run.sh dist/*.whl $(SUITE)
	$(INTEGRATION)/sharded/run.sh dist/*.whl $(SUITE)
	$(INTEGRATION)/verl/run.sh dist/*.whl $(SUITE)
	$(INTEGRATION)/agent/run.sh dist/*.whl

test-data-tools: wheel
	$(INTEGRATION)/ray/run.sh dist/*.whl
	$(INTEGRATION)/parquet/run.sh dist/*.whl $(SUITE)

test-arm: .venv/tools
	$(INTEGRATION)/platforms/arm.sh

check-platforms:
	$(INTEGRATION)/platforms/check.sh

FUZZ_SECONDS ?= 300
FUZZ_TARGETS ?= npy_header envelopes body logprobs decode pieces group
# Without a sanitizer, cargo-fuzz runs on stable Rust.
fuzz:
	cargo fuzz --version || cargo install --locked cargo-fuzz
	for target in $(FUZZ_TARGETS); do \
		cargo fuzz run --sanitizer none $$target -- -max_total_time=$(FUZZ_SECONDS) -dict=fuzz/tokens.dict || exit; \
	done

valgrind: .venv/built
	$(BIN)/python $(INTEGRATION)/valgrind.py

bench: .venv/built
	mkdir -p build
	$(BIN)/pytest -q -c benches/pytest.ini benches --benchmark-json=build/bench.json
	$(BIN)/python benches/chart.py build/bench.json build/speed.png

bench-verifiers: wheel
	benches/verifiers/run.sh dist/*.whl

bench-replay: wheel
	benches/replay/run.sh dist/*.whl
	benches/megatron/run.sh dist/*.whl
	PYTHONPATH=examples $(INTEGRATION)/trl/python.sh dist/*.whl benches/trl/step_cost.py

trl-example: wheel
	mkdir -p build
	$(INTEGRATION)/trl/python.sh dist/*.whl examples/trl_grpo.py build/trl-gap.png

# Downloads a model of 1.3 billion parameters.
replay: wheel
	$(INTEGRATION)/transformers/granite.sh dist/*.whl

# Cargo finds the extension already built, so this only packs it.
wheel: .venv/built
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
