PYTHON ?= python3
BIN := .venv/bin
PIP := -m pip install --quiet --constraint constraints.txt
# Which rows `make learn` or `make results` runs, as ROWS='ppo-* dqn-taxi', and which workloads
# `make bench` or `make bench-offline` does.
ROWS ?=
WORKLOADS ?=
# The git revision that `make bench-against` compares with.
REVISION ?= HEAD
# `make test-gpu DEVICE=cpu` runs the same steps briefly on the CPU.
DEVICE ?= cuda
REPORT ?= results/gpu.md
# A GPU machine often has its own Python, with the right torch in it.
GPU_PYTHON := $(if $(wildcard .venv),$(BIN)/python,$(PYTHON))
OLDEST ?= .venv-oldest
BUILT_FROM := pyproject.toml constraints.txt setup.py $(wildcard policies/backends/csrc/*)
EVERYTHING := '.[atari,cluster,minari,mlflow,mujoco,onnx,storage,sweep,tables,view,wandb,envs,dev]'
ON_HOSTS := $(foreach name,aws rayjob slurm ssh,tests/cluster/test_$(name).py)
WAITING := tests/cluster/test_storage.py tests/rollick/algorithms

.PHONY: test-cluster-hosts test-cluster-waiting test-cluster-rest
.PHONY: install train test lint test-cluster test-gpu test-oldest learn learn-quick results
.PHONY: bench bench-against bench-offline bench-gpu soak docs

install: .venv/.all

train: .venv/.base
	$(BIN)/rollick train examples/cartpole.yaml

test: lint
	$(BIN)/pytest -m "not cluster" --numprocesses 2

lint: .venv/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-cluster: .venv/.all .wheels/.all
	$(MAKE) --jobs --output-sync test-cluster-hosts test-cluster-waiting test-cluster-rest

# Much of their time is spent waiting, so the three run side by side, each in its own namespace.
test-cluster-hosts:
	.ci/isolated $(BIN)/pytest -m cluster $(ON_HOSTS)

test-cluster-waiting:
	.ci/isolated $(BIN)/pytest -m cluster $(WAITING)

test-cluster-rest:
	.ci/isolated $(BIN)/pytest -m cluster $(addprefix --ignore=,$(ON_HOSTS) $(WAITING))

test-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu_report --device $(DEVICE) --report '$(REPORT)'

test-oldest: $(OLDEST)/.all
	$(OLDEST)/bin/pytest -m "not cluster" --numprocesses 2

learn: .venv/.all
	set -f; $(BIN)/python -m benchmarks.learn $(ROWS)

learn-quick: .venv/.all
	rm -f results/quick.jsonl
	$(BIN)/python -m benchmarks.learn --quick --results results/quick.jsonl

results: .venv/.all
	set -f; $(BIN)/python -m benchmarks.published $(ROWS)

bench: .venv/.all .venv-peers/.peers
	.ci/isolated $(BIN)/python -m benchmarks.speed $(WORKLOADS)
	$(if $(WORKLOADS),,$(BIN)/python -m benchmarks.growth && $(BIN)/python -m benchmarks.scale)

bench-against: .venv/.all
	$(BIN)/python -m benchmarks.speed --against '$(REVISION)' $(WORKLOADS)

bench-offline: .venv/.all .venv-peers/d3rlpy
	PYTHONPATH=.venv-peers/d3rlpy $(BIN)/python -m benchmarks.offline $(WORKLOADS)

bench-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu

soak: .venv/.base
	$(BIN)/python -m benchmarks.soak

docs: .venv/.base
	$(BIN)/python -m docs.settings_reference > docs/settings.md

.venv/.base: $(BUILT_FROM)
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP) --editable .
	touch $@

.venv/.all: $(BUILT_FROM)
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP) --editable $(EVERYTHING)
	touch .venv/.base $@

# The test hosts have no network, so the cluster files' setup commands install from here.
.wheels/.all: pyproject.toml constraints.txt | .venv/.all
	rm -rf .wheels
	$(BIN)/python -m pip download --quiet --constraint constraints.txt --dest .wheels \
		'.[cluster,storage]' setuptools
	touch $@

$(OLDEST)/.all: $(BUILT_FROM) .ci/oldest.py
	$(PYTHON) -m venv $(OLDEST)
	$(PYTHON) .ci/oldest.py > $(OLDEST)/constraints.txt
	$(OLDEST)/bin/python -m pip install --quiet --constraint $(OLDEST)/constraints.txt \
		--editable $(EVERYTHING)
	touch $@

.venv-peers/.peers: benchmarks/peers.txt constraints.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --requirement benchmarks/peers.txt
	.venv-peers/bin/python $(PIP) --upgrade --no-deps --target .venv-peers/ours gymnasium
	touch $@

# d3rlpy runs beside Rollick, on our torch and Gymnasium, so it gets only what .venv lacks.
.venv-peers/d3rlpy: benchmarks/d3rlpy.txt | .venv/.all
	rm -rf $@
	$(BIN)/python $(PIP) --no-deps --target $@ --requirement $<
