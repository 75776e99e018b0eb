# Each target but `gpu` sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench gpu

demo: .venv/.demo
	$(BIN)/python examples/demo.py

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: .venv/.dev
	for name in rotation variants frameworks serving attention attention_frameworks; do $(BIN)/python benchmarks/$$name.py || exit; done

# Uses $(PYTHON) as it is, since a GPU machine has its own builds of torch and Triton.
gpu: export PYTHONPATH := src
gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'this needs a CUDA or ROCm GPU'"
	$(PYTHON) -m pytest -q tests/engines tests/attention/test_attend.py tests/attention/test_torch.py \
		tests/test_serving.py tests/frameworks/test_torch.py \
		-k "(triton or gpu or e5m2) and not mixed_frameworks and not compiled_code"
	$(PYTHON) benchmarks/gpu.py
	$(PYTHON) benchmarks/serving.py cuda
	$(PYTHON) benchmarks/attention.py cuda

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint requirements-dev.txt --editable ".[torch]"
	touch $@

.venv/.dev: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt --editable .
	touch $@
