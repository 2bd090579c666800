# CONTRIBUTING.md explains the targets and these variables.
PYTHON ?= python3
WORKERS ?= 3
NEWEST := $(shell sed -n 's/^torch==//p' requirements-gpu.txt)

# Each choice of torch has an environment of its own.
ifdef TORCH
override TORCH := $(TORCH:newest=$(NEWEST))
VENV ?= .venv-torch-$(TORCH)
PIN := torch==$(TORCH)
else
VENV ?= .venv
PIN := -c constraints.txt
endif
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)
# pip compiles nothing here, so Python must keep what it compiles: the tests start it very often.
unexport PYTHONDONTWRITEBYTECODE
# The tests run make themselves, and must not inherit this run's variables.
PYTEST := env -u MAKEFLAGS -u TORCH -u VENV -u ARGS $(BIN)/python -m pytest \
	-n $(WORKERS) --dist loadgroup --no-loadscope-reorder

.PHONY: demo test test-all test-gpu environment lab lint bench

demo: $(VENV)/has-base  ## run the quickstart on eight ranks
	$(BIN)/python -m nbdist demo

test: $(VENV)/has-test  ## run the pure tests, and one real pass over each main feature
	$(PYTEST) -m 'everyday and not gpu' $(ARGS)

test-all: $(VENV)/has-test  ## run every test, and the notebooks under nbval
	$(PYTEST) $(ARGS)

ifdef GPU_PYTHON
test-gpu:  ## run the gpu tests, on this machine's GPUs or else on simulated ones
	tests/on-gpus $(GPU_PYTHON) python -m pytest -m gpu $(ARGS)
else ifdef TORCH
test-gpu: $(VENV)/has-test
	tests/on-gpus $(BIN)/python python -m pytest -m gpu $(ARGS)
else
test-gpu:
	$(MAKE) test-gpu TORCH=newest
endif

environment: $(VENV)/has-test  ## only install what the tests need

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
	$(BIN)/python -m pip install --quiet --no-compile $(PIN) -e '.$(if $(filter base,$*),,[$*])'
	touch $@
