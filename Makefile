PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: test demo bench gpu-check

test: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(BIN)/pytest -q -n auto --maxprocesses 4

demo: $(VENV)/.plot
	$(BIN)/python examples/tutorial.py

# For example: make bench ARGS="all --avx2"
bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

# Installs nothing: the Python on PATH brings CuPy, Triton, pytest and any peers.
# On a slow machine: make gpu-check ARGS="--minutes 60"
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp file per extra, so that each target installs only what it needs.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
