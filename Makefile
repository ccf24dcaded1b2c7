PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal
EXTRAS_lm := cpu,lm
EXTRAS_dev := cpu,lm,dev
EXTRAS_bench := cpu,lm,bench

.PHONY: demo test test-full lint bench

demo: .venv/.lm
	$(BIN)/mlxkernels demo $(ARGS)

test: .venv/.dev
	$(PYTEST) -m "not full" $(ARGS)

test-full: .venv/.dev
	$(PYTEST) $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.bench
	$(BIN)/mlxkernels bench $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each extra. On macOS `cpu` adds only JAX: MLX keeps its Metal build.
.venv/.lm .venv/.dev .venv/.bench: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS_$*)]"
	touch $@
