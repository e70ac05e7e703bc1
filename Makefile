PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin

.PHONY: demo test lint types conformance fuzz mutants bench recipes backends

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: $(VENV)/.installed
	$(BIN)/python -m benchmarks.demo

test: $(VENV)/.installed
	$(BIN)/pytest -q -n 2 --dist worksteal

conformance: $(VENV)/.installed
	$(BIN)/python tests/support/conformance.py

fuzz: $(VENV)/.installed
	$(BIN)/python tests/support/fuzz.py
	PYTHONPATH=tests/support $(BIN)/python tests/extract/test_stream_properties.py 100
	PYTHONPATH=tests/support $(BIN)/python tests/extract/test_unrolling.py 0 50

mutants: $(VENV)/.installed
	$(BIN)/python -m benchmarks.mutants --one-in 60 --seed 2

$(VENV)/.bench: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[bench]'
	touch $@

recipes: recipe-optimum recipe-quantizers recipe-genai recipe-web

recipe-%: $(VENV)/.bench
	$(BIN)/python -m benchmarks.recipes $*

bench: $(VENV)/.bench
	$(BIN)/python -m compileall -q eopt ir rules extract cost_models executor  # as the peers are
	$(BIN)/python -m benchmarks.suite

backends: $(VENV)/.bench
	$(BIN)/python -m benchmarks.backends.page

lint: types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd build/types && $(BIN)/lint-imports --config ../../pyproject.toml

# mypy cannot follow setuptools' package-dir, so it reads a tree of links.
types: $(VENV)/.installed
	mkdir -p build/types/eopt
	find build/types/eopt -xtype l -delete
	ln -sfr eopt/* ir rules extract cost_models executor build/types/eopt/
	ln -sfr benchmarks build/types/
	cd build/types && $(BIN)/mypy --config-file ../../pyproject.toml -p eopt -p benchmarks
