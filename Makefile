PYTHON ?= python3
BIN := .venv/bin
export VIRTUAL_ENV := $(CURDIR)/.venv
export PATH := $(VIRTUAL_ENV)/bin:$(PATH)
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal --durations 15
RUST_SOURCES := Cargo.toml Cargo.lock $(shell find rust -name '*.rs' -o -name Cargo.toml)

.PHONY: demo test test-long test-learning test-one-learning dist check-wheel check-oldest
.PHONY: release-check lint setup gpu-bundle gpu-check dpo-smoke

demo: setup
	$(BIN)/python -m trainer

# A tiny random SD3, dummy pairs, and offline DPO through verl-omni's arguments.
NUM_GPUS ?= 1
TOTAL_TRAIN_STEPS ?= 1
NUM_PAIRS ?= $(shell expr 2 '*' $(NUM_GPUS))
DATA_DIR ?= experiments/dpo-smoke/data
DATA_FILE ?= $(DATA_DIR)/smoke.parquet
MODEL_PATH ?= experiments/dpo-smoke/sd3-tiny
dpo-smoke: setup
	$(BIN)/python -m trainer data dpo-dummy --model "$(MODEL_PATH)" --output "$(DATA_FILE)" --pairs $(NUM_PAIRS)
	set -f; $(BIN)/python -m trainer $$(cat configs/verl_offline_dpo.args) \
		actor_rollout_ref.model.path="$(MODEL_PATH)" data.train_files="$(DATA_FILE)" data.val_files="$(DATA_FILE)" \
		data.train_batch_size=$(NUM_GPUS) actor_rollout_ref.actor.ppo_mini_batch_size=$(NUM_GPUS) \
		trainer.n_gpus_per_node=$(NUM_GPUS) trainer.default_local_dir=experiments/dpo-smoke/run \
		trainer.total_training_steps=$(TOTAL_TRAIN_STEPS) trainer.total_epochs=$(TOTAL_TRAIN_STEPS)

test: setup
	cargo test --release --workspace
	$(PYTEST) -m "not learning and not slow"

test-long: setup
	$(PYTEST) -m "learning or slow"

test-learning: setup
	$(PYTEST) -m learning

test-one-learning: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest 'tests/training/test_demo.py::test_a_video_student_learns_through_a_target[0]'

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	cargo fmt --check
	cargo clippy --workspace --all-targets -- -D warnings

dist: setup
	rm -rf dist
	$(BIN)/maturin build --out dist
	$(BIN)/maturin sdist --out dist

check-wheel: dist
	PYTHON=$(PYTHON) .ci/check-install dist/*.whl

# What takes too long for every change.
release-check: test-long check-oldest

# One environment serves both, so the wheel is tried with the oldest PyTorch that we accept.
check-oldest: gpu-bundle dist
	export PYTHON=$(PYTHON) && bare=$$(mktemp -d) && trap 'rm -rf "$$bare"' EXIT && \
		.ci/rehearse-gpu "$$bare" && .ci/check-install dist/*.whl "$$bare"

# What a GPU machine with PyTorch lacks, if it has neither Rust nor a network.
gpu-bundle: setup
	rm -rf gpu-bundle
	$(BIN)/pip install --quiet --no-deps --no-compile --target gpu-bundle 'omegaconf>=2.4' 'filelock>=3.30'
	cp -r python/tokenstream gpu-bundle/

# Builds nothing. PARTS chooses among the parts.
gpu-check:
	$(PYTHON) tests/gpu/check.py $(PARTS)

setup: .venv/.built

$(BIN)/maturin:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install 'maturin>=1.9.4,<2'

.venv/.built: pyproject.toml $(RUST_SOURCES) | $(BIN)/maturin
	$(BIN)/maturin develop --extras dev
	touch $@
