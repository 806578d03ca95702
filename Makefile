PYTHON ?= python3
VENV ?= .venv
# More extras for the environment, such as EXTRAS=export,webgpu. Tests that need a missing one skip.
EXTRAS ?=

# For test-gpu. The extras with NVIDIA's libraries are installed only where there is a driver.
GPU_EXTRAS ?= $(if $(shell command -v nvidia-smi),cuda$(comma)tensorrt,test)

BIN := $(VENV)/bin
comma := ,

.PHONY: demo test test-all test-gpu test-interop test-runtimes lint install

install:
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[test$(if $(EXTRAS),$(comma)$(EXTRAS))]"

demo: install
	$(BIN)/onnx-fp16 optimize hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx -o build/minilm.fp16.onnx --force

test: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

# Every one of onnx's node tests, 1,000 damaged files and 1,000 graphs of each fuzzer, where `test` runs a seeded share.
# Then the exports that take too long for `test`.
test-all: EXTRAS = export
test-all: install
	ONNX_FP16_ALL_CASES=1 $(BIN)/pytest --capture no --quiet tests/conformance tests/fuzz
	$(BIN)/pytest --numprocesses 2 --no-skips -m slow tests/export

# On a machine with an NVIDIA GPU. Once the environment and the models are there, it needs no network.
test-gpu:
	@$(BIN)/python -c "import onnx_fp16, pytest, torch" 2>/dev/null || $(MAKE) install EXTRAS=export,$(GPU_EXTRAS)
	$(BIN)/python -m benchmarks.gpu $(ARGS)

# Every operator against its simulation, in Firefox, on Dawn and on an emulated ARM64 chip.
test-runtimes: install
	tests/runtimes/setup
	ONNX_FP16_ALL_CASES=1 $(BIN)/pytest --numprocesses 2 tests/runtimes

test-interop: EXTRAS = export
test-interop: install
	PATH="$(abspath $(BIN)):$$PATH" tests/interop/run

lint: EXTRAS = dev
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
