PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: run test lint docs benchmark

run: $(VENV)/.installed
	$(BIN)/dynpg fit FrozenLake8x8-v1

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 -q

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

benchmark: $(VENV)/.peers
	$(BIN)/python -m experiments benchmark

$(VENV)/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev $(VENV)/.peers: $(VENV)/.%: $(VENV)/.installed
	$(INSTALL) --editable ".[$*]"
	touch $@
