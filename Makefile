PYTHON ?= python3
BIN := .venv/bin
# Python compiles the few modules that are imported. Compiling all of them slows the install.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --only-binary pydiffsol --constraint constraints.txt
# Where that is forbidden, each process that a test starts spends seconds compiling PyTorch's again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs benchmark

demo: .venv/.runtime
	$(BIN)/odeflow demo

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/mkdocs build --strict

benchmark: .venv/.benchmarks
	$(BIN)/python -m benchmarks.ordinary
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.stiff
	$(BIN)/python -m benchmarks.operations
	$(BIN)/python -m benchmarks.scaling

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/.dev .venv/.benchmarks: .venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	touch $@
