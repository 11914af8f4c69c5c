PYTHON ?= python3
WORKERS ?= 3
BIN := .venv/bin
# The lower bound in pyproject.toml. Name another to try that.
OLD_RAY ?= 2.55.0
PARALLEL := --numprocesses $(WORKERS) --dist loadgroup

.PHONY: install demo lint protos check-protos constraints
.PHONY: test test-cluster test-simulation test-browser test-hosts test-images test-interop
.PHONY: test-manual test-oldest-ray test-upgrade

install: .venv/.installed

demo: install
	$(BIN)/prorata demo

test: install
	$(BIN)/pytest $(PARALLEL) -m 'smoke or not (ray or simulation or browser)'

test-cluster: install
	$(BIN)/pytest $(PARALLEL) -m 'ray and not (smoke or alone)'
	$(BIN)/pytest -m alone tests/integration

test-simulation: install
	$(BIN)/pytest $(PARALLEL) -m simulation

# Needs Chromium.
test-browser: install
	$(BIN)/pytest $(PARALLEL) -m browser

# Needs root. Its tests mostly wait, so they run side by side.
test-hosts: install
	$(BIN)/pytest $(PARALLEL) tests/hosts

# Needs git's history, from which it builds the last release.
test-upgrade: install
	$(BIN)/pytest --numprocesses $(WORKERS) tests/upgrade

# Needs podman, docker-registry and busybox-static.
test-images: install
	$(BIN)/pytest tests/images

test-interop: install
	tests/interop/setup
	tests/interop/setup-ml
	$(BIN)/pytest tests/interop

# The shell examples of the manual. Needs what the hosts and the images need.
test-manual: install
	tests/interop/setup-ml
	$(BIN)/pytest $(PARALLEL) tests/manual

# The tests that face Ray most directly.
test-oldest-ray: .venv-ray-$(OLD_RAY)/.installed
	.venv-ray-$(OLD_RAY)/bin/pytest $(PARALLEL) -m 'not alone' \
		tests/cluster/controller/test_negotiation.py \
		$(addprefix tests/integration/test_,agent_actor.py autoscaling.py beside_ray.py ray_jobs.py)
	.venv-ray-$(OLD_RAY)/bin/pytest -m alone tests/integration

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

.venv-ray-%/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	sed 's/^ray==.*/ray==$*/' constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/pip install --quiet --constraint $(@D)/constraints.txt --editable '.[dev]'
	touch $@

.venv-protoc/.installed: protos/requirements.txt
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/pip install --quiet --requirement protos/requirements.txt
	touch $@
