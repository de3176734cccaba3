PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python

NOTEBOOKS := $(patsubst notebooks/%,build/notebooks/%,$(wildcard notebooks/*.ipynb))

.PHONY: run test test-full lint docs site

run: $(VENV)/.product
	$(BIN)/fedjax-rec run $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

test-full: $(VENV)/.dev $(NOTEBOOKS)
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

docs: $(NOTEBOOKS)
	$(MAKE) site

site: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

build/notebooks/%: notebooks/% $(shell find fedjax_rec -name '*.py') | $(VENV)/.dev
	mkdir -p build/notebooks
	$(BIN)/jupyter execute --timeout=900 --output=$(CURDIR)/$@ $<

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.product: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable ".[dev]"
	touch $@ $(VENV)/.product
