PYTHON ?= python3
BIN := .venv/bin
# The demo needs CUDA's libraries only where there is a GPU to run on.
DEMO_EXTRAS := $(if $(shell command -v nvidia-smi),[cuda])

# The tests start many processes, each of which would compile every module that it imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo fuzz fuzz-compiled fuzz-functions lint pytest stress test

demo: .venv/demo.installed
	$(BIN)/python examples/demo.py

test: .venv/test.installed
	$(MAKE) --no-print-directory --jobs=2 --keep-going lint pytest

lint: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

pytest: .venv/test.installed
	$(BIN)/pytest -n 2 --dist worksteal

stress: .venv/test.installed
	$(BIN)/pytest -m slow

# As in: make fuzz ARGS="--target sim --seconds 600"
fuzz: .venv/test.installed
	$(BIN)/python -m tests.fuzz $(ARGS)

# eg.jit against the plain function, and torch.compile against eager.
fuzz-functions fuzz-compiled: fuzz-%: .venv/test.installed
	$(BIN)/python -m tests.fuzz.$* $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.$(DEMO_EXTRAS)'
	touch $@

# Most of PyTorch's modules are never imported, so pip need not compile them.
.venv/test.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --no-compile --editable '.[cuda,dev]'
	touch $@
