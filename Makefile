# Each target does its own set-up: Debian's packages if they are missing, and a virtual environment.

PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: help demo test single bench soak

help:
	@echo 'make demo     run the reference jobs on private servers, until Ctrl-C'
	@echo 'make test     ruff, mypy and the tests; ARGS goes to pytest'
	@echo 'make single   build dist/scheduler.pyz'
	@echo 'make bench    the benchmark; ARGS=--help lists its options'
	@echo 'make soak     the fault soak; ARGS=--help lists its options'

demo: $(VENV)/.installed | needs-servers
	@exec $(BIN)/python examples/demo.py .demo

test: $(VENV)/.extra-test | needs-all
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/pytest -n 4 $(ARGS)

single: $(VENV)/.extra-single
	$(BIN)/python -m interfaces.host.single dist/scheduler.pyz

bench: $(VENV)/.extra-test $(VENV)/.extra-bench | needs-all
	$(BIN)/python -m tests.bench $(ARGS)

soak: $(VENV)/.extra-test | needs-all
	$(BIN)/python -m tests.faults.soak $(ARGS)

needs-%:
	@PYTHON='$(PYTHON)' .ci/packages $*

$(VENV)/.installed: setup.cfg pyproject.toml | needs-python
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/.extra-%: $(VENV)/.installed
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@

# apt and pip each take one caller at a time.
.NOTPARALLEL:
