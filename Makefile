PYTHON ?= python3
BIN := .venv/bin

# The tests start many processes, each of which would compile Earshot again.
unexport PYTHONDONTWRITEBYTECODE

# uv is many times quicker than pip. It is given pip's index, and pip takes over if that is not enough.
INDEX = $${PIP_INDEX_URL:-$$($(BIN)/pip config get global.index-url 2>/dev/null)}
WANTED = --quiet --constraint constraints.txt --editable '$(PROJECT)'

.PHONY: demo test lint jars bytecode soak pin

demo: .venv/installed
	$(BIN)/earshot demo --live --overwrite

# Many tests wait for a window to end, so two cores keep four workers busy.
test: .venv/installed-dev
	$(MAKE) --no-print-directory --jobs=3 lint jars bytecode
	$(BIN)/pytest -n 4 --dist loadscope --no-loadscope-reorder

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# These two are done once here, or every worker would wait for the first and repeat the second. pytest reports failures.
jars: .venv/installed-dev
	-$(BIN)/python -c "import pathlib, pipeline.broker.jvm as jvm; \
		[jvm.jars(pom) for pom in pathlib.Path('pipeline').rglob('*.pom.xml')]"

bytecode: .venv/installed-dev
	-$(BIN)/pytest --collect-only > /dev/null

soak: .venv/installed-dev
	$(BIN)/pytest -m soak

# Record the versions now installed as the tested ones.
pin:
	$(BIN)/pip list --format=freeze --exclude-editable --exclude pip --exclude setuptools > constraints.txt

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv

.venv/installed: PROJECT := .
.venv/installed-dev: PROJECT := .[dev,embeddings]
.venv/installed .venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/uv
	UV_DEFAULT_INDEX="$(INDEX)" $(BIN)/uv pip install --python .venv $(WANTED) || $(BIN)/pip install $(WANTED)
	touch $@
