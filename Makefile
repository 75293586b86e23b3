# Each target first makes .venv, with the versions pinned in constraints.txt.
PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
OLDEST := .venv/oldest/$(notdir $(BIN))/python
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test test-slow test-oldest lint

demo: .venv/has-haltwise
	$(BIN)/haltwise study quick

test: .venv/has-dev
	$(BIN)/python -m pytest -n auto --dist loadfile -m "not slow"

test-slow: .venv/has-dev
	$(BIN)/python -m pytest -n auto -m slow

# In an environment of its own, with the lowest versions that pyproject.toml allows.
test-oldest: | .venv/pyvenv.cfg
	$(PYTHON) -m venv .venv/oldest
	$(PYTHON) tests/oldest.py --versions > .venv/oldest/lowest.txt
	$(OLDEST) -m pip install --quiet --constraint .venv/oldest/lowest.txt --editable ".[onnx]"
	$(OLDEST) tests/oldest.py

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/has-haltwise: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(INSTALL) .
	touch $@

.venv/has-dev: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(INSTALL) ".[dev]"
	touch $@ .venv/has-haltwise
