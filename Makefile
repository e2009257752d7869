PYTHON ?= python3
BIN := .venv/bin
export VIRTUAL_ENV := $(CURDIR)/.venv
export PATH := $(VIRTUAL_ENV)/bin:$(PATH)
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
RUST_SOURCES := Cargo.toml Cargo.lock $(shell find rust -name '*.rs' -o -name Cargo.toml)

.PHONY: demo test test-learning lint setup gpu-check

demo: setup
	$(BIN)/python -m trainer

test: setup
	cargo test --release --package tokenstream
	$(PYTEST) -m "not learning"

test-learning: setup
	$(PYTEST) -m learning

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	cargo fmt --check
	cargo clippy --workspace --all-targets -- -D warnings

# Builds nothing, so that it runs on any GPU machine with torch, triton and pytest.
gpu-check:
	$(PYTHON) kernels/gpu_check.py

setup: .venv/.built

$(BIN)/maturin:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install 'maturin>=1.9.4,<2'

.venv/.built: pyproject.toml $(RUST_SOURCES) | $(BIN)/maturin
	$(BIN)/maturin develop --extras dev
	touch $@
