PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# uv only makes installing quicker; `pip install .` gives the same environment.
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python

.PHONY: demo test lint benchmark

demo: $(VENV)/.has-package
	$(BIN)/latent-stream demo

test: $(VENV)/.has-test
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(VENV)/.has-lint $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.has-bench
	$(BIN)/python benchmarks/compare.py

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.has-package: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable ".[$*]"
	@touch $@
