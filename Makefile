PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: demo test lab lint bench

demo: $(VENV)/has-base  ## run the quickstart on eight ranks
	$(BIN)/python -m nbdist demo

test: $(VENV)/has-test  ## run the tests, and the notebooks under nbval
	$(BIN)/python -m pytest $(ARGS)

lab: $(VENV)/has-lab  ## open the quickstart in JupyterLab
	$(BIN)/python -m jupyterlab notebooks/01-quickstart.ipynb $(ARGS)

lint: $(VENV)/has-test $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# In an environment of its own, because one of the peers changes JupyterLab.
bench:  ## measure nbdist beside its peers
	$(MAKE) VENV=.venv-bench .venv-bench/has-bench
	.venv-bench/bin/python benchmarks/peers.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Each stamp stands for one extra of pyproject.toml.
$(VENV)/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.$(if $(filter base,$*),,[$*])'
	touch $@
