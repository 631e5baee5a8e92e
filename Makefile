# Each target but test-gpu makes the virtual environment that it needs.

PYTHON ?= python3
OLDEST ?= build/oldest
FAULTS ?= 1000
SEED ?= 0
BIN := .venv/bin
GPU_TESTS := tests/gpu tests/examples/test_frameworks.py tests/data/loader/test_devices.py \
	tests/tabular/training/test_trial.py tests/tabular/training/fused \
	tests/integrations/test_lightning_callbacks.py
# transformers needs a later safetensors than the oldest that feedline takes.
TRANSFORMERS_TESTS := $(wildcard src/feedline/integrations/transformers*.py) \
	tests/integrations/test_transformers.py \
	tests/integrations/test_transformers_sweep.py \
	tests/tabular/encoding/column_types/test_pretrained.py
TRANSFORMERS_EXPORT := tests/tabular/export/test_columns.py::test_texts_are_fed_as_a_pretrained
IN_PARALLEL := --numprocesses 2 --dist loadgroup --no-loadscope-reorder
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test test-fast test-gpu test-oldest soak lint reference bench clean

demo: .venv/.demo  ## Tune a model on scikit-learn's digits, and predict with it
	$(BIN)/python examples/digits.py build/demo/digits.csv
	rm -rf build/demo/run
	$(BIN)/feedline tune build/demo/digits.csv --label digit --trials 8 --out build/demo/run
	$(BIN)/feedline predict build/demo/run build/demo/digits.csv --out build/demo/predictions.csv
	$(BIN)/feedline report build/demo/run

test: .venv/.dev  ## Run all tests
	$(BIN)/pytest -q $(IN_PARALLEL)

test-fast: .venv/.dev  ## Leave out the tests that start Ray, a browser or other processes, or run long
	$(BIN)/pytest -q $(IN_PARALLEL) -m "not slow"

test-gpu: export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
test-gpu:  ## Run the CUDA tests and the loader's GPU benchmark, with PYTHON's own packages
	$(PYTHON) -c "import torch; print(torch.__version__, torch.cuda.get_device_name())"
	$(PYTHON) -m pytest -q -rfEs --tb=short --numprocesses 4 --timeout 240 -m gpu $(GPU_TESTS); \
		status=$$?; $(PYTHON) benchmarks/loader_gpu.py && exit $$status

test-oldest: $(OLDEST)/bin/uv  ## Run the fast tests and a Ray sweep at the floors of pyproject.toml
	$< pip compile --quiet --python $(OLDEST) --resolution lowest-direct --no-deps \
		--extra bio --extra demo --extra onnx --extra ray --extra shards --extra xlsx \
		pyproject.toml >$(OLDEST)/floors.txt
	$< pip install --quiet --python $(OLDEST) --constraint $(OLDEST)/floors.txt --editable '.[test]'
	$(OLDEST)/bin/pytest -q $(IN_PARALLEL) -m "not slow or oldest" \
		$(addprefix --ignore=,$(TRANSFORMERS_TESTS)) --deselect $(TRANSFORMERS_EXPORT)

soak: .venv/.dev  ## Disturb sweeps with signals and damaged files, and check their results
	$(BIN)/python scripts/soak.py --faults $(FAULTS) --seed $(SEED)

lint: .venv/.dev  ## Check style, types and layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: .venv/.dev  ## Generate docs/reference.md from the docstrings
	$(BIN)/python scripts/reference.py >docs/reference.md

bench: .venv/.bench  ## Install the peers that the benchmarks compare with

clean:
	rm -rf .venv build

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(OLDEST)/bin/uv:
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --disable-pip-version-check uv

.venv/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[$*]'
	touch $@
