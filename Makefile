# Each target but `gpu` sets up the virtual environment that it needs. CONTRIBUTING.md describes them.
PYTHON ?= python3
SCRIPTS := $(if $(filter Windows_NT,$(OS)),Scripts,bin)
BIN := .venv/$(SCRIPTS)
# Compiling every installed module to bytecode would take longer than installing it, so imports do that.
INSTALL := -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
PYTEST := -m pytest -n 2 --dist loadfile $(ARGS)

.PHONY: demo test test-offline test-oldest test-newest lint docs bench gpu

test test-offline test-oldest test-newest: export OMP_NUM_THREADS := 1

demo: .venv/.demo
	$(BIN)/python examples/demo.py

test: .venv/.dev
	$(BIN)/python $(PYTEST)

test-offline: .venv/.dev
	$(BIN)/python $(PYTEST) -m "not download"

# The development packages, unpinned. For the oldest, each lower bound in pyproject.toml becomes a pin.
test-oldest test-newest: test-%:
	$(PYTHON) -m venv .venv-$*
	sed -E 's/^([A-Za-z0-9_-]+)[=>]=[^;]*/\1/' requirements-dev.txt > .venv-$*/requirements.txt
	$(if $(filter oldest,$*),grep -oE '[a-z_-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' >> .venv-$*/requirements.txt)
	.venv-$*/$(SCRIPTS)/python $(INSTALL) --upgrade --requirement .venv-$*/requirements.txt --editable .
	.venv-$*/$(SCRIPTS)/python $(PYTEST)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

docs: .venv/.dev
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs . build/manual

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

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml requirements-dev.txt | .venv/pyvenv.cfg
	$(BIN)/python $(INSTALL) --constraint requirements-dev.txt --editable ".[torch]"
	touch $@

.venv/.dev: pyproject.toml requirements-dev.txt | .venv/pyvenv.cfg
	$(BIN)/python $(INSTALL) --requirement requirements-dev.txt --editable .
	touch $@
