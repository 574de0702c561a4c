# Needs only make and Python. docs/install.md says what is chosen for each machine.
PYTHON ?= python3
VENV ?= .venv
# The pinned versions. If empty, they are chosen by the system, the driver and the GPUs.
CONSTRAINTS ?=
# What `make run` installs beside lmkiln: any of s3, tensorboard and wandb.
EXTRAS ?= s3
BIN := $(abspath $(VENV))/bin
UV = $(or $(shell command -v uv),.tools/bin/uv)
INSTALL = PYTHONPATH=src $(PYTHON) -S -m lmkiln.installer.install \
	--uv "$(UV)" --venv "$(VENV)" --constraints "$(CONSTRAINTS)"

.PHONY: setup run test test-all test-long test-core test-compiled lint bench gpu-check docker-check constraints hashes docs uv programs

setup: uv
	@$(INSTALL) dev mlx s3 tensorboard wandb

uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 8) and "lmkiln needs Python 3.11 to 3.14: make PYTHON=python3.12")'
	@test -x "$(UV)" || $(PYTHON) -m pip install --quiet --target .tools uv \
		|| { $(PYTHON) -m venv .tools && .tools/bin/pip install --quiet uv; } \
		|| { echo "lmkiln needs uv, or a Python with pip or venv to install it with." >&2; exit 2; }

run: uv
	@$(INSTALL) $(EXTRAS)
	"$(BIN)/lmkiln" run
	@echo "For the lmkiln command: source $(VENV)/bin/activate"

test: setup
	"$(BIN)/pytest" -n 2 -m "not slow"

WITH_PROGRAMS = UV="$(abspath $(UV))" \
	PATH="$$PATH:$(abspath .tools/programs/bin):$(abspath .tools/ollama/bin)"

# The slow checks: whole runs, other programs, other installs, and compilation.
test-all: test programs
	$(WITH_PROGRAMS) "$(BIN)/pytest" -n 2 -m "slow and not long"
	$(MAKE) test-core VENV=.venv-cuda12 CONSTRAINTS=constraints-cuda12.txt

# More ways of interrupting whole runs, for which CI has no time. Run them before a release.
test-long: setup programs
	$(WITH_PROGRAMS) "$(BIN)/pytest" -n 2 -m long
	$(MAKE) test-compiled VENV=.venv-cuda12 CONSTRAINTS=constraints-cuda12.txt

# An S3 server, llama.cpp and Ollama, for the tests. With no conda to fetch them, those tests are skipped.
CONDA = $(shell command -v micromamba || command -v mamba || command -v conda)
CREATE = "$(CONDA)" create --quiet --yes --override-channels -c conda-forge --prefix
programs: # Ollama is kept apart: it crashes on llama.cpp's build of ggml.
	$(if $(CONDA),test -x .tools/programs/bin/llama-server \
		|| $(CREATE) "$(abspath .tools/programs)" seaweedfs 'llama.cpp=*=cpu*')
	$(if $(CONDA),test -x .tools/ollama/bin/ollama || $(CREATE) "$(abspath .tools/ollama)" 'ollama=*=cpu*')

# What touches torch, without DVC. test-all runs it on the oldest torch that is supported.
test-core: setup
	"$(BIN)/pytest" -n 2 -m "not slow" tests/distributed tests/inference tests/kernels tests/model tests/optim tests/training tests/tuning
	"$(BIN)/pytest" -n 2 tests/training/test_launch.py tests/distributed/test_steps.py -k "FSDP2 or aot_eager"

# The layouts under the real compiler. test-long runs it on the oldest torch.
test-compiled: setup
	"$(BIN)/pytest" tests/distributed/test_steps.py -k "inductor or coalesced"

lint: setup
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports" --no-cache

bench: setup
	"$(BIN)/python" -m benchmarks.speed $(ARGS)

gpu-check: uv
	@$(INSTALL)
	"$(BIN)/python" -m lmkiln.selfcheck

# Builds the image without a Docker engine or a registry, and runs the demo in it. Needs root.
docker-check:
	$(PYTHON) tests/docker_check.py

# After a change to lmkiln that keeps its results. Until then, it counts as a user's edit.
hashes: setup
	"$(BIN)/python" -m lmkiln.recipe.code

docs: setup
	"$(BIN)/python" -m lmkiln.cli.reference > docs/commands.md

PIN = "$(UV)" pip compile pyproject.toml --all-extras --universal --python-version 3.11 \
	--no-header --no-annotate --quiet -c -
constraints: uv
	printf 'torch==2.14.1\nllguidance==1.6.1\npypdfium2==5.11.0\n' | $(PIN) -o constraints.txt
	printf 'torch==2.10.0\nllguidance==1.6.1\npypdfium2==5.11.0\n' | $(PIN) -o constraints-cuda12.txt
