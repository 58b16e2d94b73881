PYTHON ?= python3
SOURCE ?= examples
VENV := .venv
BIN := $(VENV)/bin
INSTALL = -m pip install --quiet --disable-pip-version-check
APT = $(if $(filter 0,$(shell id -u)),,sudo) apt-get --yes --quiet --no-install-recommends
# An editable install compiles nothing, and where Python may not cache bytecode every start would.
COMPILE = $(BIN)/python -m compileall -q ckptflow deployments expectations flows tasks
# Four workers keep two cores busy, since many tests wait for a server or a lock.
PARALLEL = --numprocesses 4 --dist loadfile --no-loadscope-reorder
AZURITE := .tools/azurite/node_modules/.bin/azurite-blob

.PHONY: run test test-slow soak soak-hosts lint test-stores test-trainers test-light test-beside bench tools lock clean

run: $(VENV)/.run ## The main job on examples/, or on SOURCE=..., then the report
	$(BIN)/ckptflow run "$(SOURCE)"
	$(BIN)/ckptflow report --out ckptflow-report.html

test: $(VENV)/.dev ## The quick tests
	$(BIN)/pytest $(PARALLEL)

test-slow: $(VENV)/.dev ## All tests, with the default timers and every crash point
	$(BIN)/pytest $(PARALLEL) --slow

soak: $(VENV)/.dev ## 10,000 faults in simulated worlds; SOAK="--help" lists the options
	@$(COMPILE)
	$(BIN)/python -m tests.simulation $(SOAK)

soak-hosts: $(VENV)/.dev ## 10,000 faults in simulated jobs of several hosts; SOAK="FIRST_SEED FAULTS"
	$(BIN)/python -m tests.simulation.clusters $(or $(SOAK),0 10000)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --quiet tests/test_imports.py

test-stores: $(VENV)/.dev .tools/bin/garage $(AZURITE) ## Real MinIO, SeaweedFS, Garage and Ceph, Azurite and a stand-in for GCS, on loopback
	command -v radosgw >/dev/null || { $(APT) update && $(APT) install radosgw ceph-mon ceph-osd; }
	$(BIN)/pytest --slow -m stores tests/stores/test_real_stores.py
	$(BIN)/pytest --slow -m 'not trainers' tests/clouds

test-trainers: $(VENV)/.dev .venv-trainers/.ready ## The gauntlet of docs/launching.md, and other tests with real trainers
	TRAINER_PYTHON=$(CURDIR)/.venv-trainers/bin/python $(BIN)/pytest --numprocesses 2 -m trainers tests/trainers

test-light: $(VENV)/.dev ## The compute nodes' commands, in the light install, also with NumPy 1
	rm -rf .venv-light .venv-numpy1 light/build
	$(PYTHON) -m venv .venv-light
	.venv-light/bin/python $(INSTALL) ./light --constraint requirements-light.txt
	$(PYTHON) -m venv .venv-numpy1
	grep -Ev '^(numpy|ml_dtypes)=' requirements-light.txt > .venv-numpy1/pins.txt
	.venv-numpy1/bin/python $(INSTALL) ./light 'numpy<2' --constraint .venv-numpy1/pins.txt
	rm -rf light/build
	$(BIN)/pytest tests/light/installed.py

test-beside: $(VENV)/.dev ## Both installs, unpinned, into an environment with torch, JAX and TensorFlow
	rm -rf .venv-beside
	$(PYTHON) -m venv .venv-beside
	.venv-beside/bin/python $(INSTALL) --no-compile $$(grep -E '^(torch|jax|tensorflow-cpu)==' tests/trainers/requirements.txt)
	$(BIN)/pytest tests/light/beside_trainers.py
	rm -rf .venv-beside build light/build

bench: $(VENV)/.dev .tools/bin/restic .tools/awscrt .real-runs/.ready ## Against s5cmd, rclone and restic; BENCH="--help" lists the options
	@$(COMPILE)
	$(BIN)/python -m benchmarks $(BENCH)

tools: .tools/bin/minio ## MinIO for the S3 tests; needs micromamba

.tools/bin/minio:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools --channel conda-forge minio-server

.tools/bin/restic: | .tools/bin/minio
	micromamba install --yes --quiet --prefix $(CURDIR)/.tools --channel conda-forge rclone restic s5cmd

.tools/awscrt: | $(VENV)/.dev .tools/bin/minio
	$(BIN)/python $(INSTALL) --target $@ awscrt

.tools/bin/garage: | .tools/bin/minio
	micromamba install --yes --quiet --prefix $(CURDIR)/.tools --channel conda-forge seaweedfs garage

$(AZURITE): | .tools/bin/minio
	npm install --prefix .tools/azurite --ignore-scripts --no-audit --no-fund azurite@3.37.0

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ckptflow needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into $(VENV); this takes a few minutes, once."
	$(BIN)/python $(INSTALL) --constraint constraints.txt --editable .
	@$(COMPILE)
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python $(INSTALL) --constraint constraints.txt --editable '.[dev]'
	@$(COMPILE)
	@touch $@ $(VENV)/.run

.venv-trainers/.ready: tests/trainers/requirements.txt
	$(PYTHON) -m venv .venv-trainers
	.venv-trainers/bin/python $(INSTALL) --requirement $<
	@touch $@

.real-runs/.ready: | .venv-trainers/.ready
	@echo "Training four small models on a copy of all-MiniLM-L6-v2; this takes a few minutes, once."
	HF_HUB_DISABLE_TELEMETRY=1 .venv-trainers/bin/python benchmarks/real_runs.py $(@D)
	@touch $@

lock: $(VENV)/.dev ## Pin what is installed in .venv
	$(BIN)/python -m pip list --format freeze --exclude ckptflow --exclude pip > constraints.txt

clean:
	rm -rf $(VENV) .venv-trainers .venv-light .venv-numpy1 .venv-beside .real-runs .tools
	rm -rf build *.egg-info light/build light/*.egg-info
