# uv finds or downloads this interpreter. It can be a version or a path.
PYTHON ?= $(shell cat .python-version)
UV_VERSION := 0.14.1
UV := .venv-uv/bin/uv
BIN := .venv/bin
PYTEST_FLAGS ?= --numprocesses 2 --dist loadfile
ASSETS := metaphor/reporting/html/assets
export DENO_NO_UPDATE_CHECK := 1

.PHONY: install install-vllm lock run lint test test-slow test-vllm soak

install: .venv/installed

# vLLM requires an older Torch, so it has its own environment.
install-vllm: .venv-vllm/installed

$(UV):
	python3 -m venv --clear .venv-uv
	.venv-uv/bin/python -m pip install --quiet --disable-pip-version-check uv==$(UV_VERSION)

.venv/installed: .python-version pyproject.toml requirements.txt | $(UV)
	$(UV) venv --quiet --clear --seed --python $(PYTHON) $(@D)
	$(UV) pip install --quiet --compile-bytecode --python $(@D) --requirement requirements.txt --editable .
	touch $@

.venv-vllm/installed: .python-version pyproject.toml constraints.txt | $(UV)
	$(UV) venv --quiet --clear --seed --python $(PYTHON) $(@D)
	$(UV) pip install --quiet --compile-bytecode --python $(@D) --constraint constraints.txt --editable ".[vllm]"
	touch $@

# Pins stay as they are unless you pass LOCK_FLAGS=--upgrade.
lock: COMPILE = $(UV) pip compile --quiet --universal --no-annotate --custom-compile-command "make lock" \
	--python $(PYTHON) --extra dev --extra aws $(LOCK_FLAGS) pyproject.toml
lock: | $(UV)
	$(COMPILE) --output-file requirements.txt
	$(COMPILE) --extra vllm --output-file constraints.txt

run: install
	$(BIN)/metaphor run ray_jobs/demo.yaml

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/deno lint $(ASSETS)
	$(BIN)/deno fmt --check --line-width 120 $(ASSETS)/*.js $(ASSETS)/*.css
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PYTEST_FLAGS) -m "not slow and not vllm and not soak"

# TESTS selects paths, as pytest's arguments do.
test-slow: install
	$(BIN)/pytest -m "slow and not vllm and not soak" $(TESTS)

test-vllm: install-vllm
	$(UV) pip install --quiet --python .venv-vllm --constraint constraints.txt --editable ".[dev]"
	.venv-vllm/bin/pytest -m vllm

soak: install
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PYTEST_FLAGS) -m soak
