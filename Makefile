PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
OLDEST := $(VENV)-oldest
OUT ?= build/gpu
GPU_TESTS ?= cuda cuda_kernels attention sharing sampling
BURST_TESTS := architectures encoders vision faults memory any_change scenarios turns async
PYTEST := -m pytest -q -n auto --maxprocesses 4

.PHONY: demo test oldest test-oldest test-all test-install lint models openvino gpu

demo: $(VENV)/.package
	$(BIN)/python scripts/demo.py

# The workers share the cores, so their idle threads must sleep, not spin.
test test-oldest test-all: export OMP_WAIT_POLICY := passive
# A tiny model gains nothing from threads. The kernels' tests start their own.
test test-oldest: export OMP_NUM_THREADS := 1

# It samples the long sweeps, and leaves out the slow tests.
test: $(VENV)/.dev
	$(BIN)/python $(PYTEST)

oldest: $(OLDEST)/.done

# What touches transformers, on the oldest version that setup.cfg declares.
test-oldest: oldest
	$(OLDEST)/bin/python $(PYTEST) -m core $$(grep -l pytest.mark.core tests/*.py)

# Every test, case and architecture; then again with the accelerators forced on, and with bursts.
test-all: $(VENV)/.dev
	$(BIN)/python $(PYTEST) --everything
	HF_CB_ACCELERATORS=always $(BIN)/python $(PYTEST) --everything -m "not both_paths"
	HF_CB_ACCELERATORS=bursts $(BIN)/python $(PYTEST) --everything $(BURST_TESTS:%=tests/test_%.py)

# A wheel and a git install, each in a fresh environment.
test-install:
	PYTHON=$(PYTHON) TORCH=$(TORCH) scripts/check_install.sh

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

models: $(VENV)/.dev
	$(BIN)/python scripts/support_table.py

# The benchmark's peer needs an environment of its own: optimum-intel pins an older transformers.
# torchvision comes along with it, is not needed, and does not load beside every build of torch.
openvino:
	$(PYTHON) -m venv .venv-openvino
	.venv-openvino/bin/pip install -q $(TORCH) openvino-genai optimum-intel
	.venv-openvino/bin/pip uninstall -qy torchvision

# Tokens against stock, then the benchmark, even if a test fails. It downloads nothing, and uses the
# environment that PYTHON is in, which needs torch, transformers, triton, peft, accelerate, scipy, pytest and pytest-xdist.
# GPU_TESTS=cuda_architectures runs every architecture instead.
gpu: export PYTHONPATH := $(CURDIR)
gpu:
	$(PYTHON) -c 'import torch; assert torch.cuda.is_available(), "there is no CUDA device"'
	OMP_NUM_THREADS=1 timeout 240 $(PYTHON) -m pytest -q -n auto --maxprocesses 12 --device cuda --everything $(GPU_TESTS:%=tests/test_%.py); \
	tests=$$?; $(PYTHON) scripts/gpu_benchmark.py --output $(OUT) && exit $$tests

$(VENV)/.package: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q $(TORCH)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.dev: $(VENV)/.package
	$(BIN)/pip install -q $(TORCH) -e ".[dev]"
	touch $@

$(OLDEST)/.done: setup.cfg
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install -q $(TORCH)
	$(OLDEST)/bin/pip install -q -e . pytest pytest-xdist scipy trl llguidance "transformers==$$(sed -n 's/^ *transformers>=\([0-9.]*\).*/\1/p' setup.cfg)"
	touch $@
