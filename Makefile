# Each target sets up what it needs in .venv, which reuses a torch that $(PYTHON) already has.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(wildcard csrc/*/* python/*.cpp tests/gpu/host/* tests/ops/*.cpp)

.PHONY: demo test lint format sanitize triton-compile install-check gpu-check gpu-wheels bench clean
.PHONY: docs wheel neon

demo: $(VENV)/.built
	$(BIN)/privkernels train dpsgd --epsilon 3

# Most tests are too small to use two threads, so each core takes its own. Many start Python anew,
# which bytecode makes quicker.
test: $(VENV)/.dev
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -q -n 2 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

sanitize: $(VENV)/.dev
	bash .ci/sanitize $(BIN)/python

triton-compile: $(VENV)/.dev
	bash .ci/triton-compile $(BIN)/python

# Offline, so on $(PYTHON)'s own packages. GPU_CHECK="--device cpu" rehearses it.
OUT ?= gpu-check
gpu-check:
	$(PYTHON) bench/gpu_check.py --out $(OUT) $(GPU_CHECK)

# What a GPU's image seldom has, or has too old. Run it where there is a network, under the same
# version of Python, and take wheels/ along.
GPU_WHEELS ?= dp-accounting dm-tree opacus transformers trl peft accelerate liger-kernel kernels \
	tomlkit datasets dill multiprocess xxhash huggingface-hub hf-xet httpx2 httpcore2 truststore
gpu-wheels:
	$(PYTHON) -m pip download -q --no-deps --only-binary :all: -d wheels $(GPU_WHEELS)

install-check: $(VENV)/.dev
	bash .ci/install-check $(BIN)/python

docs: $(VENV)/.dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

wheel: $(VENV)/.dev
	bash .ci/wheel $(BIN)/python

neon: $(VENV)/.dev
	bash .ci/neon $(BIN)/python build/neon -k baseline tests/ops --ignore tests/ops/test_noise_attacks.py

bench: $(VENV)/.dev
	$(BIN)/privkernels bench
	$(BIN)/privkernels bench --suite steps --seconds 30

clean:
	rm -rf $(VENV) build dist site *.egg-info privkernels/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(shell $(PYTHON) -c 'import torch' 2>/dev/null && echo --system-site-packages) $(VENV)

$(VENV)/.built: pyproject.toml setup.py $(wildcard csrc/*/* python/*.*) | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.dev: pyproject.toml setup.py $(wildcard csrc/*/* python/*.*) | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[dev,docs,hf,timm]'
	touch $@ $(VENV)/.built
