PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PEERS ?= .venv-peers

.PHONY: demo test lint long-run peers

demo: $(VENV)/installed
	$(BIN)/prefixkv demo $(ARGS)

test: $(VENV)/installed
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

long-run: $(VENV)/installed
	$(BIN)/python -m tests.core.machine.long_run --steps 1000000

peers:
	PYTHON=$(PYTHON) benchmarks/setup_peers.sh $(PEERS)

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -c constraints.txt -e ".[dev]"
	touch $@
