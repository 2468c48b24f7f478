VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
INSTALLED := .venv/installed

.PHONY: demo test check lint install

demo: $(INSTALLED)
	$(BIN)/tda demo

test: $(INSTALLED)
	$(PYTEST)

check: lint
	$(PYTEST) -m 'not (slow or extended or ray or model or s3 or browser)'

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt .python-version
	@$(PYTHON) -c 'import sys; sys.exit(not sys.version.startswith("$(VERSION)."))' \
		|| { echo 'tda needs Python $(VERSION). Name it, as in: make $(MAKECMDGOALS) PYTHON=/path/to/python' >&2; exit 2; }
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
