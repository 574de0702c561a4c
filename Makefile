# Needs only Python 3.11 or later, and make.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# torch for CUDA 13, or for CUDA 12 where the driver or the card is too old for that.
CONSTRAINTS ?= $(shell $(PYTHON) -I src/lmkiln/hardware/nvidia.py)
UV = $(or $(shell command -v uv),.tools/bin/uv)

.PHONY: setup run test test-all test-long test-core lint bench gpu-check docker-check constraints uv programs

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
test-all: test programs
	UV="$(abspath $(UV))" PATH="$$PATH:$(abspath .tools/programs/bin)" "$(BIN)/pytest" -n 2 -m "slow and not long"
	$(MAKE) test-core VENV=.venv-cuda12 CONSTRAINTS=constraints-cuda12.txt

# More ways of interrupting whole runs. They are left out of CI, to keep it within 40 minutes.
test-long: setup
	"$(BIN)/pytest" -n 2 -m long

# An S3 server and llama.cpp, for the tests. With no conda to fetch them, those tests are skipped.
CONDA = $(shell command -v micromamba || command -v mamba || command -v conda)
programs:
	$(if $(CONDA),test -x .tools/programs/bin/llama-server || "$(CONDA)" create --quiet --yes \
		--prefix "$(abspath .tools/programs)" --override-channels -c conda-forge \
		seaweedfs 'llama.cpp=*=cpu*')

# What touches torch, without DVC. test-all runs it on the oldest torch that is supported.
test-core: setup
	"$(BIN)/pytest" -n 2 -m "not slow" tests/kernels tests/model tests/optim tests/training tests/tuning

lint: setup
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports" --no-cache

bench: setup
	"$(BIN)/python" -m benchmarks.speed $(ARGS)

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
