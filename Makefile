PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test test-unit lint faults bench gpu-check keys

demo: .venv/installed
	$(BIN)/python entrypoints/tune_conmix.py

test: .venv/installed
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

test-unit: .venv/installed
	$(BIN)/pytest tests/unit

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

faults: .venv/installed
	$(BIN)/pytest -m campaign

bench: .venv/installed
	$(BIN)/python -m benchmarks.epoch --memory
	$(BIN)/python -m benchmarks.predict
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.driver

# It installs nothing, because a GPU machine may have no network.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,python3) -m benchmarks.gpu_check

keys: .venv/installed
	$(BIN)/python tests/key_reference.py > docs/keys.md

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt -e '.[dev]'
	touch $@

# Accuracy checks on real images: make accuracy-sticker DATA=DIRECTORY, or make accuracy for all methods.
ACCURACY_TARGETS := $(addprefix accuracy-,aad conmix guided nrc shot sticker)
DATA ?= $(error Set DATA to a directory that contains pacs/photo and pacs/cartoon)
.PHONY: accuracy $(ACCURACY_TARGETS)

accuracy: .venv/installed
	$(BIN)/python -m benchmarks.accuracy "$(DATA)"

$(ACCURACY_TARGETS): accuracy-%: .venv/installed
	$(BIN)/python -m benchmarks.accuracy "$(DATA)" $*
