PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Most tests wait on a job rather than compute, so a few more workers than cores is quickest.
WORKERS ?= 4
# Jobs start thousands of interpreters, and each would compile the sources anew.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

GPU_PYTHON := $(or $(wildcard $(BIN)/python),$(PYTHON))

.PHONY: demo install test test-fast test-gpu coverage lint reference simulate soak benchmark benchmark-dashboard benchmark-gpu

demo: $(VENV)/.installed
	$(BIN)/trainonce demo

test: lint
	tests/tools/install-system-packages $(VENV)
	$(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal -m "not alone"
	$(BIN)/pytest -m alone

test-fast: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal -m "not slow"

install: $(VENV)/.installed-dev

# These two install nothing, since a GPU's node may have no network.
test-gpu:
	$(GPU_PYTHON) -m pytest --numprocesses $(WORKERS) --dist worksteal tests/gpu $(or $(ARGS),--on-a-gpu)

benchmark-gpu:
	PYTHONPATH=tests $(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

coverage: $(VENV)/.installed-dev
	tests/tools/install-system-packages $(VENV)
	rm -rf .coverage-data
	$(BIN)/coverage run -m pytest $(or $(ARGS),--numprocesses $(WORKERS) --dist worksteal -m "not alone")
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

reference: $(VENV)/.installed-dev
	PYTHONPATH=tests $(BIN)/python -m manual.reference

simulate: $(VENV)/.installed-dev
	PYTHONPATH=tests $(BIN)/python -m simulation $(ARGS)

soak: $(VENV)/.installed-dev
	tests/tools/install-system-packages $(VENV)
	PYTHONPATH=tests $(BIN)/python -m soak $(ARGS)

benchmark: $(VENV)/.installed-dev
	tests/tools/install-system-packages $(VENV)
	PYTHONPATH=tests $(BIN)/python -m benchmarks $(ARGS)

benchmark-dashboard: $(VENV)/.installed-dev
	tests/tools/install-system-packages $(VENV)
	PYTHONPATH=tests $(BIN)/python benchmarks/dashboard.py $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11+ is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) $(shell grep '^torch==' constraints.txt)
	$(INSTALL) --editable '.[train]'
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed tests/older-frameworks.txt
	$(INSTALL) --editable '.[train,postgres,dev]'
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/older-frameworks --requirement tests/older-frameworks.txt
	touch $@
