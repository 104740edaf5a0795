PYTHON ?= python3
VENV ?= .venv
ARGS ?= experiment=compact
DATA_ROOT ?= ~/.cache/softmmp
BIN = $(VENV)/bin

.PHONY: train test lint install bench gpu accuracy ablation guards small rejection guarantees decisions text stream images heads optimizers minimizing modules paper paper-ecoc

train: $(VENV)/usable  ## Train on scikit-learn's digits. Give other overrides with ARGS="model=ecoc" or ARGS="experiment=short_code".
	$(BIN)/softmmp train $(ARGS)

test: install
	$(BIN)/pytest -n 2

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/installed

$(VENV)/usable: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed: $(VENV)/usable
	$(BIN)/pip install --quiet --editable ".[dev,onnx,pretrained,text]"
	touch $@

bench: export OMP_WAIT_POLICY = PASSIVE
bench: export GOMP_SPINCOUNT = 1000
bench: install  ## With idle threads set as the command sets them.
	$(BIN)/pip install --quiet --editable ".[bench]"
	$(BIN)/python -m scripts.benchmarks.speed --data-root $(DATA_ROOT)
	$(BIN)/python -m scripts.benchmarks.commands --data-root $(DATA_ROOT)
	$(BIN)/python -m scripts.benchmarks.heads onnx --data-root $(DATA_ROOT)
	$(BIN)/python -m scripts.benchmarks.evaluations
	$(BIN)/python -m scripts.benchmarks.bbob
	$(BIN)/python -m scripts.benchmarks.scale

gpu: install  ## Checks and times every path, in under ten minutes, whichever of them fail.
	$(BIN)/python -m scripts.benchmarks.gpu

accuracy: install
	$(BIN)/pip install --quiet --editable ".[bench]"
	$(BIN)/python -m scripts.benchmarks.tables --data-root $(DATA_ROOT)
	$(BIN)/python -m scripts.benchmarks.accuracy --data-root $(DATA_ROOT)

small: install
	$(BIN)/pip install --quiet lightgbm
	$(BIN)/python -m scripts.benchmarks.small --data-root $(DATA_ROOT)

ablation guards rejection guarantees decisions text stream images heads optimizers: install
	$(BIN)/python -m scripts.benchmarks.$@ --data-root $(DATA_ROOT)

minimizing modules: install
	$(BIN)/pip install --quiet --editable ".[bench]"
	$(BIN)/python -m scripts.benchmarks.$@ --data-root $(DATA_ROOT)

paper: install
	$(BIN)/python -m scripts.papers.softmmp --data-root $(DATA_ROOT)

paper-ecoc: install
	$(BIN)/python -m scripts.papers.ecoc --data-root $(DATA_ROOT)
