PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint requirements-dev.txt
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

.PHONY: demo test quick lint versions outside bench

demo: .venv/demo-ready
	$(BIN)/whynan run examples/digits_convnet.py; test $$? -eq 3

test: lint
	$(PYTEST)

quick: .venv/dev-ready
	$(PYTEST) -m "not slow" tests/model tests/runtime tests/launch tests/frameworks/torch tests/frameworks/numpy

lint: .venv/dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

versions:
	$(PYTHON) tests/versions/run.py $(ONLY)

outside: .venv/dev-ready
	$(PYTEST) --dist load --exhaustive tests/outside

bench: .venv/dev-ready
	$(BIN)/python benchmarks/run.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo-ready: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(INSTALL) --editable . torch scikit-learn
	touch $@

.venv/dev-ready: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(INSTALL) --editable . --requirement requirements-dev.txt
	touch $@
