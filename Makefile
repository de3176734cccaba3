PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python

NOTEBOOKS := $(patsubst notebooks/%,build/notebooks/%,$(wildcard notebooks/*.ipynb))

.PHONY: run test test-full lint docs site

run: .venv/.product
	$(BIN)/fedjax-rec run $(ARGS)

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

test-full: .venv/.dev $(NOTEBOOKS)
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

docs: $(NOTEBOOKS)
	$(MAKE) site

site: .venv/.dev
	$(BIN)/mkdocs build --strict

build/notebooks/%: notebooks/% $(shell find fedjax_rec -name '*.py') | .venv/.dev
	mkdir -p build/notebooks
	$(BIN)/jupyter execute --timeout=900 --output=$(CURDIR)/$@ $<

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/.product: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable ".[dev]"
	touch $@ .venv/.product
