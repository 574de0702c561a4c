# Needs only Python 3.11 or later, and make.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# torch for CUDA 13, or for CUDA 12 where the driver or the card is too old for that.
CONSTRAINTS ?= $(shell $(PYTHON) -I src/lmkiln/hardware/nvidia.py)
UV = $(or $(shell command -v uv),.tools/bin/uv)

.PHONY: setup run test test-all test-core lint gpu-check docker-check constraints uv seaweedfs

setup: $(VENV)/$(CONSTRAINTS)

# A copy of the pins marks what is installed.
$(VENV)/$(CONSTRAINTS): $(CONSTRAINTS) pyproject.toml | uv
	test -x "$(BIN)/python" || "$(UV)" venv --python "$(PYTHON)" "$(VENV)"
	"$(UV)" pip install --quiet --python "$(VENV)" --compile-bytecode -c $(CONSTRAINTS) -e ".[dev,s3,tensorboard,wandb]"
	rm -f "$(VENV)"/constraints*.txt && cp $(CONSTRAINTS) "$@"

uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "lmkiln needs Python 3.11 or later: make PYTHON=python3.12")'
	@test -x "$(UV)" || $(PYTHON) -m pip install --quiet --target .tools uv \
		|| { $(PYTHON) -m venv .tools && .tools/bin/pip install --quiet uv; }

run: setup
	"$(BIN)/lmkiln" run

test: setup
	"$(BIN)/pytest" -n 2 -m "not slow"

# The slow checks: other programs, other installs, and compilation.
test-all: test seaweedfs
	UV="$(UV)" PATH="$$PATH:$(abspath .tools/seaweedfs/bin)" "$(BIN)/pytest" -n 2 -m slow
	$(MAKE) test-core VENV=.venv-cuda12 CONSTRAINTS=constraints-cuda12.txt

# The S3 server of the tests. Without it, and without a conda to fetch it, those tests are skipped.
CONDA = $(shell command -v micromamba || command -v mamba || command -v conda)
seaweedfs:
	$(if $(CONDA),test -x .tools/seaweedfs/bin/weed || "$(CONDA)" create --quiet --yes \
		--prefix "$(abspath .tools/seaweedfs)" --override-channels -c conda-forge seaweedfs)

# What touches torch, without DVC. test-all runs it on the oldest torch that is supported.
test-core: setup
	"$(BIN)/pytest" -n 2 -m "not slow" tests/kernels tests/model tests/optim tests/training tests/tuning

lint: setup
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports" --no-cache

gpu-check: setup
	"$(BIN)/python" -m lmkiln.selfcheck

# Builds the image without a Docker engine or a registry, and runs the demo in it. Needs root.
docker-check:
	$(PYTHON) tests/docker_check.py

PIN = "$(UV)" pip compile pyproject.toml --all-extras --universal --python-version 3.11 \
	--no-header --no-annotate --quiet -c -
constraints: uv
	echo torch==2.14.1 | $(PIN) -o constraints.txt
	echo torch==2.10.0 | $(PIN) -o constraints-cuda12.txt
