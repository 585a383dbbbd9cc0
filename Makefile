PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile --durations 10
# The versions that the tests run on. Set TORCH=torch for the newest build.
TORCH ?= torch==2.13.0 $(if $(filter Linux,$(shell uname -s)),$(if $(shell command -v nvidia-smi),,'triton==3.6.*'))

# Every kernel against its twin. These tests take the GPU if there is one.
KERNEL_TESTS = tests/ops/test_sampling.py \
	$(filter-out %/test_compile.py,$(wildcard tests/ops/cuda/test_*.py))
# The other files with a test marked `gpu`. Their remaining tests are for a CPU.
GPU_TESTS = $(filter-out $(KERNEL_TESTS),$(shell grep -rlF mark.gpu tests --include='test_*.py'))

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
# TRL's wheel holds real chat templates, and sentence-transformers is the oracle for embeddings.
# The last set is the lowest transformers and typer that pyproject.toml allows, with mistral-common,
# whose presence changes how tokenizers are loaded.
TRL := .venv/overlays/trl
SBERT := .venv/overlays/sbert
OLDEST := .venv/overlays/oldest
LOWEST = $(shell sed -n 's/.*"$(1)>=\([0-9.]*\)".*/$(1)==\1/p' pyproject.toml)
$(TRL)/installed: PACKAGES = --no-deps trl==1.20.0
$(SBERT)/installed: PACKAGES = --no-deps sentence-transformers==6.3.0 \
	scikit-learn==1.9.1 scipy==1.17.1 joblib==1.6.0 cloudpickle narwhals threadpoolctl
$(OLDEST)/installed: PACKAGES = $(call LOWEST,transformers) $(call LOWEST,typer) \
	mistral-common 'numpy<2.4'
OLDEST_TESTS := tests/frontend/text tests/server/api/test_chat.py tests/cli/test_flags.py
# The environment's huggingface-hub announces a pytest plugin that the overlay's older one lacks.
NO_HUB_PLUGIN := -p no:huggingface_hub

.venv/overlays/%/installed: .venv/installed
	rm -rf $(@D)
	$(BIN)/pip install --quiet --target $(@D) $(PACKAGES)
	touch $@

test-full: lint $(TRL)/installed $(SBERT)/installed $(OLDEST)/installed
	PYTHONPATH=$(CURDIR)/$(TRL):$(CURDIR)/$(SBERT) $(PYTEST)
	PYTHONPATH=$(CURDIR)/$(TRL):$(CURDIR)/$(OLDEST) $(PYTEST) $(NO_HUB_PLUGIN) $(OLDEST_TESTS)

test-gpu: setup
	$(BIN)/python -c 'import torch; assert torch.cuda.is_available(), "no CUDA device"'
	$(BIN)/pytest -n 4 $(KERNEL_TESTS)
	$(BIN)/pytest -n 4 -m gpu $(GPU_TESTS)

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

# The RL trainers run on this environment's torch. Of their dependencies, they get only those that
# their clients import. SkyRL and ART ask for Python 3.12, which their clients do not need.
TRAINERS := .venv/overlays/trainers
$(TRAINERS)/installed: PACKAGES = --no-deps --ignore-requires-python \
	skyrl==0.5.0 loguru orjson pybase64 openpipe-art==0.5.23 httpx httpcore \
	renderers==0.1.12 prime-pydantic-config==0.4.3 \
	datasets==5.2.0 pyarrow pandas python-dateutil dill==0.4.1 multiprocess==0.70.19 xxhash

test-clients: setup $(CLIENTS:%=.venv/clients/%/installed) $(TRL)/installed $(TRAINERS)/installed
	$(BIN)/pytest -v tests/clients/check_clients.py
	HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 PYTHONPATH=$(CURDIR)/$(TRL):$(CURDIR)/$(TRAINERS) \
		$(BIN)/pytest -v tests/clients/check_trainers.py
