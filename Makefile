FLAVOR ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda || echo cpu)
BIN := .venv/bin
READY := .venv/.ready
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal --quiet

# With PYTHON=python3, gpu-check uses that Python's own packages and installs nothing.
PYTHON ?= $(BIN)/python
ENVIRONMENT := $(if $(filter $(BIN)/python,$(PYTHON)),setup)
# Each takes under 8 minutes, and is a target of its own.
GPU_PARTS := gpu-doctor gpu-test-runs gpu-test-rest \
	$(addprefix gpu-bench-,0.6B 0.6B-nf4 8B 8B-nf4 long-chats gemma4 mixture sampling long-row)
BENCH_0.6B := --shape Qwen3-0.6B
BENCH_0.6B-nf4 := --shape Qwen3-0.6B --quantize nf4
BENCH_8B := --shape Qwen3-8B
BENCH_8B-nf4 := --shape Qwen3-8B --quantize nf4
BENCH_long-chats := --shape Qwen3-0.6B --workloads long-chats
BENCH_gemma4 := --shape Gemma-4-E2B
BENCH_mixture := --shape Qwen3-30B-A3B
BENCH_sampling := --shape Qwen3-0.6B --workloads sampling
BENCH_long-row := --shape Qwen3-8B --quantize nf4 --workloads long-row --device_memory 24

.PHONY: setup llama-cpp demo test slow-test service-test exhaustive-test lint validate image-test bench lock gpu-check $(GPU_PARTS)

setup: $(READY)

$(READY): pyproject.toml $(wildcard requirements/*.txt)
	UV_COMPILE_BYTECODE=1 scripts/install.sh .venv $(FLAVOR) test harness conda dev
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --no-build-isolation --editable .
	touch $@

llama-cpp: .llama.cpp/.ready

.llama.cpp/.ready: requirements/llama-cpp.conda.txt | $(READY)
	$(BIN)/python scripts/llama_cpp.py .llama.cpp
	touch $@

demo: setup
	$(BIN)/tunecrate sft --recipe demo

test: setup
	$(PYTEST) -m "not gpu and not slow and not service and not exhaustive"
	$(PYTEST) -m "gpu and not slow and not exhaustive"

slow-test: setup
	$(PYTEST) -m "not gpu and slow and not service and not exhaustive"
	$(PYTEST) -m "gpu and slow and not exhaustive"

service-test: setup llama-cpp
	$(PYTEST) --dist loadgroup -m "service and not exhaustive"

exhaustive-test: setup llama-cpp
	$(PYTEST) --dist loadgroup -m "not gpu and exhaustive"
	$(PYTEST) -m "gpu and exhaustive"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

validate: setup
	scripts/validate.sh

image-test:
	scripts/image-test.sh

bench: setup
	$(BIN)/python -m benchmarks.speed $(ARGS)

gpu-check:
	$(MAKE) --keep-going --jobs 1 $(GPU_PARTS)

gpu-doctor: $(ENVIRONMENT)
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'No GPU is visible.'"
	$(PYTHON) entrypoint.py doctor

gpu-test-runs: $(ENVIRONMENT)
	$(PYTHON) -m pytest --quiet --ignore tests/services -m gpu -k follows_the_cpu

gpu-test-rest: $(ENVIRONMENT)
	$(PYTHON) -m pytest --quiet --ignore tests/services -m gpu -k "not follows_the_cpu"

$(filter gpu-bench-%,$(GPU_PARTS)): gpu-bench-%: $(ENVIRONMENT)
	$(PYTHON) -m benchmarks.gpu_speed $(BENCH_$*) $(ARGS)

lock: setup
	UV_SYSTEM_CERTS=1 $(BIN)/python scripts/lock.py $(BIN)/uv
	$(BIN)/python scripts/llama_cpp.py --lock
