PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: test demo

test: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n auto --maxprocesses 4

demo: $(VENV)/.plot
	$(BIN)/python examples/tutorial.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp file per extra, so that each target installs only what it needs.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
