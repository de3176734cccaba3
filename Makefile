PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
PYTEST := $(BIN)/pytest -n 2 --dist worksteal

NOTEBOOKS := $(patsubst notebooks/%,build/notebooks/%,$(wildcard notebooks/*.ipynb))

.PHONY: run test test-methods test-parts test-manual test-full lint notebooks docs site

run: $(VENV)/.product
	$(BIN)/fedjax-rec run $(ARGS)

test: $(VENV)/.dev
	$(PYTEST) -m "not slow" $(ARGS)

# The slow tests, in three parts that can run on three machines.
test-methods test-parts test-manual: test-%: $(VENV)/.dev
	$(if $(filter manual,$*),$(MAKE) -j2 notebooks)
	$(PYTEST) -m "slow and $*" $(ARGS)

test-full: test test-methods test-parts test-manual

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

notebooks: $(NOTEBOOKS)

docs: notebooks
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
