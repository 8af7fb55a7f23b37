PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Most of the tests' time is compiling, so they optimise less and share what they compile. They also
# keep bytecode for their subprocesses, and glibc keeps freed memory for the next array.
TEST_ENV := OPENBLAS_NUM_THREADS=1 XLA_FLAGS=--xla_backend_optimization_level=1 \
	JAX_COMPILATION_CACHE_DIR=$(CURDIR)/.pytest_cache/jax JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0.05 \
	PYTHONDONTWRITEBYTECODE= MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=268435456
TEST_FLAGS := --numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder

.PHONY: demo test test-slow test-all test-oldest lint build

demo: $(VENV)/.test
	$(BIN)/physftm demo --out=demo --overwrite

test: $(VENV)/.test
	$(TEST_ENV) $(BIN)/pytest $(TEST_FLAGS) -m "not slow"

test-slow: $(VENV)/.test
	$(TEST_ENV) $(BIN)/pytest $(TEST_FLAGS) -m slow

test-all: $(VENV)/.test
	$(TEST_ENV) $(BIN)/pytest $(TEST_FLAGS)

test-oldest: $(VENV)/.dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-oldest
	$(BIN)/uv pip install --quiet --python .venv-oldest --resolution=lowest-direct --editable ".[test]"
	$(TEST_ENV) .venv-oldest/bin/pytest $(TEST_FLAGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

build: $(VENV)/.dev
	$(BIN)/python -m build

# One stamp for each extra, renewed when the dependencies change. `dev` includes `test`.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@ $(VENV)/.test

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
