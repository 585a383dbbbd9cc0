PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile --durations 10
# The versions that the tests run on. Set TORCH=torch for the newest build.
TORCH ?= torch==2.13.0 $(if $(filter Linux,$(shell uname -s)),$(if $(shell command -v nvidia-smi),,'triton==3.6.*'))

# Every kernel against its twin, and every file that has a test marked `gpu`.
GPU_TESTS = $(sort tests/ops/test_sampling.py \
	$(filter-out %/test_compile.py,$(wildcard tests/ops/cuda/test_*.py)) \
	$(shell grep -rlF mark.gpu tests --include='test_*.py'))

.PHONY: setup demo lint test test-full test-gpu test-clients

setup: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/python examples/demo.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(PYTEST) -m 'not slow'

# Packages that only some tests see, each set in a folder that goes on PYTHONPATH.
# TRL's wheel holds real chat templates. The other set is the lowest transformers that
# pyproject.toml allows, with mistral-common, whose presence changes how tokenizers are loaded.
TRL := .venv/overlays/trl
OLDEST := .venv/overlays/oldest
OLDEST_TRANSFORMERS := $(shell sed -n 's/.*"transformers>=\([0-9.]*\)".*/\1/p' pyproject.toml)
$(TRL)/installed: PACKAGES = --no-deps trl==1.20.0
$(OLDEST)/installed: PACKAGES = transformers==$(OLDEST_TRANSFORMERS) mistral-common 'numpy<2.4'
TEXT_TESTS := tests/frontend/text tests/server/api/test_chat.py
# The environment's huggingface-hub announces a pytest plugin that the overlay's older one lacks.
NO_HUB_PLUGIN := -p no:huggingface_hub

.venv/overlays/%/installed: .venv/installed
	rm -rf $(@D)
	$(BIN)/pip install --quiet --target $(@D) $(PACKAGES)
	touch $@

test-full: lint $(TRL)/installed $(OLDEST)/installed
	PYTHONPATH=$(CURDIR)/$(TRL) $(PYTEST)
	PYTHONPATH=$(CURDIR)/$(TRL):$(CURDIR)/$(OLDEST) $(PYTEST) $(NO_HUB_PLUGIN) $(TEXT_TESTS)

test-gpu: setup
	$(BIN)/python -c 'import torch; assert torch.cuda.is_available(), "no CUDA device"'
	$(BIN)/pytest -n 4 $(GPU_TESTS)

# Other people's clients, against a real server. Their pins clash, so each has its own environment.
CLIENTS := lorax-client lm-eval guidellm
.venv/clients/lorax-client/installed: PACKAGES = lorax-client==0.6.3 'huggingface-hub<1'
.venv/clients/lm-eval/installed: PACKAGES = 'lm-eval[api]==0.4.13' transformers
.venv/clients/guidellm/installed: PACKAGES = guidellm==0.8.1
.venv/clients/guidellm/installed: FIRST = $(TORCH)

.venv/clients/%/installed:
	$(PYTHON) -m venv $(@D)
	$(if $(FIRST),$(@D)/bin/pip install --quiet $(FIRST))
	$(@D)/bin/pip install --quiet $(PACKAGES)
	touch $@

test-clients: setup $(CLIENTS:%=.venv/clients/%/installed)
	$(BIN)/pytest -v tests/clients/check_clients.py
