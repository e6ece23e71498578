PYTHON ?= python3
BIN := .venv/bin

# The tests start many processes, each of which would compile Earshot again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint soak pin

demo: .venv/installed
	$(BIN)/earshot demo --live --overwrite

test: lint
	$(BIN)/pytest -n 3 --dist loadscope --no-loadscope-reorder

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: .venv/installed-dev
	$(BIN)/pytest -m soak

# Record the versions now installed as the tested ones.
pin:
	$(BIN)/pip list --format=freeze --exclude-editable --exclude pip --exclude setuptools > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,embeddings]'
	touch $@
