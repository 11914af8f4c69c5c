PYTHON ?= python3
WORKERS ?= 3
BIN := .venv/bin

.PHONY: install demo test test-hosts test-interop lint protos check-protos constraints

install: .venv/.installed

demo: install
	$(BIN)/prorata demo

test: install
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup

# Needs root. Its tests mostly wait, so they run side by side.
test-hosts: install
	$(BIN)/pytest --numprocesses $(WORKERS) tests/hosts

test-interop: install
	tests/interop/setup
	tests/interop/setup-ml
	$(BIN)/pytest tests/interop

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

protos: .venv-protoc/.installed
	.venv-protoc/bin/python protos/generate.py

check-protos: .venv-protoc/.installed
	.venv-protoc/bin/python protos/generate.py --check

# Pins what is installed now.
constraints:
	$(BIN)/pip freeze --exclude-editable > constraints.txt

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "prorata needs Python 3.11 or newer; name one with make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv-protoc/.installed: protos/requirements.txt
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/pip install --quiet --requirement protos/requirements.txt
	touch $@
