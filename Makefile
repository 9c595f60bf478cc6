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
EVERYTHING := '.[atari,cluster,jax,minari,mlflow,mujoco,onnx,ray-serve,serve,storage,sweep,tables,unity,view,wandb,envs,dev]'

.PHONY: install train test test-local lint test-cluster test-envpool test-gymnax test-unity test-gpu
.PHONY: test-oldest bench-estimates bench-serve bench-unity
.PHONY: learn learn-quick results bench bench-against bench-offline bench-gpu soak docs

install: .venv/.all

train: .venv/.base
	$(BIN)/rollick train examples/cartpole.yaml

test: .venv/.all
	$(MAKE) --jobs --no-print-directory --assume-old=$< lint test-local

test-local: .venv/.all
	$(BIN)/pytest -m "not cluster" --numprocesses 2

lint: .venv/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Much of their time is spent waiting, so three processes take them, each in its own namespace.
test-cluster: .venv/.all .wheels/.all .venv-peers/mlagents-envs
	UNITY_PACKAGES='$(CURDIR)/.venv-peers/mlagents-envs' \
		$(BIN)/pytest -m "cluster or gpu" --gpu cpu --dist load --maxschedchunk 1 \
		--tx "3*popen//python='$(CURDIR)/.ci/isolated' '$(CURDIR)/$(BIN)/python'"

# The test skips itself where the import fails.
test-envpool: .venv/.all .venv-peers/envpool
	PYTHONPATH=.venv-peers/envpool $(BIN)/python -c 'import envpool'
	PYTHONPATH=.venv-peers/envpool $(BIN)/pytest tests/rollout/envs -k envpool

test-gymnax: .venv/.all .venv-peers/gymnax-packages
	PYTHONPATH=.venv-peers/gymnax-packages $(BIN)/python -c 'import gymnax'
	PYTHONPATH=.venv-peers/gymnax-packages $(BIN)/pytest tests/rollout/envs/test_jax.py

# They skip themselves without UNITY_PACKAGES, which only the stand-in for a build imports.
test-unity: .venv/.all .venv-peers/mlagents-envs
	UNITY_PACKAGES='$(CURDIR)/.venv-peers/mlagents-envs' $(BIN)/pytest tests/unity --numprocesses 2

test-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu_report --device $(DEVICE) --report '$(REPORT)'

test-oldest: $(OLDEST)/.all
	$(OLDEST)/bin/pytest -m "not cluster" --numprocesses 2

learn: .venv/.all .venv-peers/simulator-packages
	set -f; PYTHONPATH='$(CURDIR)/.venv-peers/simulator-packages' $(BIN)/python -m benchmarks.learn $(ROWS)

learn-quick: .venv/.all
	rm -f results/quick.jsonl
	$(BIN)/python -m benchmarks.learn --quick --results results/quick.jsonl

results: .venv/.all
	set -f; $(BIN)/python -m benchmarks.published $(ROWS)

bench: .venv/.all .venv-peers/.peers .venv-peers/gymnax-packages
	.ci/isolated $(BIN)/python -m benchmarks.speed $(WORKLOADS)
	$(if $(WORKLOADS),,$(BIN)/python -m benchmarks.growth && $(BIN)/python -m benchmarks.scale)

bench-against: .venv/.all .venv-peers/gymnax-packages
	$(BIN)/python -m benchmarks.speed --against '$(REVISION)' $(WORKLOADS)

bench-offline: .venv/.all .venv-peers/d3rlpy
	PYTHONPATH=.venv-peers/d3rlpy $(BIN)/python -m benchmarks.offline $(WORKLOADS)

bench-estimates: .venv/.all .venv-peers/obp
	$(BIN)/python -m benchmarks.estimates
	PYTHONPATH=.venv-peers/obp $(BIN)/python -m benchmarks.open_bandit

bench-unity: .venv/.all .venv-peers/mlagents
	.ci/isolated $(BIN)/python -m benchmarks.unity .venv-peers/mlagents

bench-serve: .venv/.all
	.ci/isolated $(BIN)/python -m benchmarks.serving $(WORKLOADS)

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

# These run beside Rollick, on our torch and Gymnasium, so they get only what .venv lacks.
.venv-peers/d3rlpy .venv-peers/obp: .venv-peers/%: benchmarks/%.txt | .venv/.all
	rm -rf $@
	$(BIN)/python $(PIP) --no-deps --target $@ --requirement $<

# It stays out of .venv, where it would take the place of Gymnasium's own environments.
.venv-peers/envpool: .ci/envpool.txt | .venv/.all
	rm -rf $@
	$(BIN)/python $(PIP) --no-deps --no-compile --target $@ --requirement $<

# It stays out of .venv, as it asks for an older Gymnasium than the one that is tested. Without
# "-packages" in its path, each run would store it as the user's own code.
.venv-peers/gymnax-packages: .ci/gymnax.txt | .venv/.all
	rm -rf $@
	$(BIN)/python $(PIP) --no-deps --target $@ --requirement $<

# They stay out of .venv, as they ask for other versions of Gymnasium and setuptools. The `tests`
# that some of them install would hide ours.
.venv-peers/simulator-packages: benchmarks/simulators.txt | .venv/.all
	rm -rf $@
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --target $@ --requirement $<
	rm -rf $@/tests

# It stays out of .venv, as its message classes need a protobuf that is too old for our export.
.venv-peers/mlagents-envs: .ci/mlagents-envs.txt | .venv/.all
	rm -rf $@
	$(BIN)/python -m pip install --quiet --no-deps --ignore-requires-python --target $@ --requirement $<

# The trainer of ML-Agents runs on our torch, so it gets only what .venv lacks or has too new.
.venv-peers/mlagents: benchmarks/mlagents.txt .ci/mlagents-envs.txt | .venv/.all
	rm -rf $@
	$(BIN)/python -m pip install --quiet --no-deps --ignore-requires-python --target $@ --requirement $<
