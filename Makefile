# Every target sets up what it needs, given Python 3.11+ and Rust.
PYTHON ?= python3
BIN := .venv/bin
EXTENSION := python/routed_experts/_core.abi3.so
RUST_SOURCES := Cargo.toml Cargo.lock $(shell find rust -type f)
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
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest routed_experts._core

format: .venv/tools
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	cargo fmt --all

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
