FLAVOR ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda || echo cpu)
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup demo test lint validate image-test bench lock

setup: $(READY)

$(READY): pyproject.toml $(wildcard requirements/*.txt)
	UV_COMPILE_BYTECODE=1 scripts/install.sh .venv $(FLAVOR) test harness dev
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --no-build-isolation --editable .
	touch $@

demo: setup
	$(BIN)/tunecrate sft --recipe demo

test: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal --quiet -m "not gpu"
	$(BIN)/pytest --numprocesses 2 --dist worksteal --quiet -m gpu

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

validate: setup
	scripts/validate.sh

image-test:
	scripts/image-test.sh

bench: setup
	$(BIN)/python -m benchmarks.speed $(ARGS)

lock: setup
	UV_SYSTEM_CERTS=1 $(BIN)/python scripts/lock.py $(BIN)/uv
