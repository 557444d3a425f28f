PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo docs test lint

demo: .venv/installed
	$(BIN)/python -m experiments.demo

docs: .venv/installed
	$(BIN)/mkdocs build

test: lint
	$(BIN)/pytest -q -n 2

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# torch goes first, so that no other package picks its version.
.venv/installed: pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@
