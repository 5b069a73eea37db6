PYTHON ?= python3
# Any pip requirement, e.g. TORCH=torch==2.13.0
TORCH ?= torch>=2.11
BIN := .venv/bin

.PHONY: bench test test-all quick lint

bench: .venv/.installed
	$(BIN)/attnbench run configs/quickstart.yaml

test: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile -m "not extended"

test-all: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile

quick: .venv/.installed-dev
	$(BIN)/pytest -n 2 -m "not slow and not hub and not gpu"

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.installed: pyproject.toml setup.py attnbench.pth
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" -e .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet -e ".[dev]"
	touch $@
