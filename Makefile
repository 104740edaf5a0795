PYTHON ?= python3
VENV ?= .venv
DATA_ROOT ?= ~/.cache/softmmp
BIN = $(VENV)/bin

.PHONY: train test lint install bench gpu accuracy ablation rejection promises decisions text stream images heads optimizers paper paper-ecoc

train: install  ## Train on scikit-learn's digits. Add overrides with ARGS="optimizer=cmaes".
	$(BIN)/softmmp train $(ARGS)

test: install
	$(BIN)/pytest -n 2

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev,onnx,pretrained,text]"
	touch $@

bench: export OMP_WAIT_POLICY = PASSIVE
bench: export GOMP_SPINCOUNT = 1000
bench: install  ## With idle threads set as the command sets them.
	$(BIN)/pip install --quiet --editable ".[bench]"
	$(BIN)/python scripts/bench_speed.py --data-root $(DATA_ROOT)
	$(BIN)/python scripts/bench_commands.py --data-root $(DATA_ROOT)
	$(BIN)/python scripts/bench_heads.py onnx --data-root $(DATA_ROOT)
	$(BIN)/python scripts/bench_evaluations.py
	$(BIN)/python scripts/bench_bbob.py
	$(BIN)/python scripts/bench_scale.py

gpu: install  ## Checks and times every path, in under ten minutes, whichever of them fail.
	$(BIN)/python scripts/bench_gpu.py

accuracy: install
	$(BIN)/pip install --quiet --editable ".[bench]"
	$(BIN)/python scripts/bench_tables.py --data-root $(DATA_ROOT)
	$(BIN)/python scripts/bench_accuracy.py --data-root $(DATA_ROOT)

ablation rejection promises decisions text stream images heads optimizers: install
	$(BIN)/python scripts/bench_$@.py --data-root $(DATA_ROOT)

paper: install
	$(BIN)/python scripts/reproduce_softmmp.py --data-root $(DATA_ROOT)

paper-ecoc: install
	$(BIN)/python scripts/reproduce_ecoc.py --data-root $(DATA_ROOT)
