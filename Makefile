PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses=logical --maxprocesses=8 --dist=worksteal
WHEEL_VENV := .venv/wheel
SOURCE_FILES := $(shell find core dashboard -type f -not -name '*.pyc')

# Without bytecode files, each of the many processes that the tests start would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-e2e lint docs wheel

demo: .venv/installed
	$(BIN)/oodscope demo --cache cache $(OPTIONS)

test: .venv/installed-dev
	$(PYTEST) tests/unit tests/integration tests/released -m "not slow" $(OPTIONS)

# The tests of the demo and of the installation start OODSCOPE_PYTHON, which has only the wheel and its dependencies.
test-e2e: .venv/installed-dev wheel
	OODSCOPE_PYTHON="$(CURDIR)/$(WHEEL_VENV)/bin/python" $(PYTEST) -m slow $(OPTIONS)

lint: .venv/installed-dev node_modules/.package-lock.json
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npm run --silent lint

docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict

wheel: $(WHEEL_VENV)/installed

$(WHEEL_VENV)/installed: pyproject.toml $(SOURCE_FILES) | $(BIN)/uv
	.ci/install-wheel $(WHEEL_VENV)
	touch $@

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --python .venv --compile-bytecode -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --python .venv -e ".[dev]"
	touch $@ .venv/installed

node_modules/.package-lock.json: package-lock.json
	npm ci --no-audit --no-fund
