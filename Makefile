PYTHON ?= python3
BIN := .venv/bin
BIOME := node_modules/.bin/biome
OLDEST := $(CURDIR)/.venv-oldest
# As if that environment were activated.
OLDEST_PYTEST := PATH="$(OLDEST)/bin:$$PATH" CONDA_PREFIX="$(OLDEST)" "$(OLDEST)/bin/python" -m pytest
LOOPBACK := $(if $(filter Darwin,$(shell uname -s)),lo0,lo)
# The tests start hundreds of processes, and each would compile steplog again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo test test-oldest lint format bench constraints check-python

help:
	@echo "make demo         train on scikit-learn's digits on 2 ranks"
	@echo "make test         run the tests"
	@echo "make test-oldest  run some of them on Python 3.10 and the oldest supported releases"
	@echo "make lint         run ruff, mypy, import-linter and Biome (which needs npm)"
	@echo "make format       format the Python, JavaScript and CSS"
	@echo "make bench        measure steplog beside its peers"
	@echo "make constraints  pin the newest release of each dependency but torch"

demo: .venv/demo.stamp
	OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=$(LOOPBACK) $(BIN)/torchrun --nproc-per-node=2 \
	  --standalone --local-addr=127.0.0.1 examples/digits.py

test: .venv/dev.stamp
	$(BIN)/pytest -n 2 $(ARGS)

# tests/oldest.txt lists the tests. Accelerate's floor is tested apart, as transformers refuses it.
test-oldest: .venv-oldest/oldest.stamp
	$(OLDEST_PYTEST) -n 2 --dist loadfile $(or $(ARGS),@tests/oldest.txt)
	$(if $(ARGS),,PYTHONPATH="$(OLDEST)/accelerate" $(OLDEST_PYTEST) tests/integrations/test_accelerate.py)

lint: node_modules/biome.stamp .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIOME) ci --error-on-warnings
	@# Biome breaks no comment and no string, so these are the lines that it leaves too long.
	! LC_ALL=C.UTF-8 grep -rnE '^.{101}' --include='*.js' --include='*.css' src

format: node_modules/biome.stamp .venv/dev.stamp
	$(BIN)/ruff format .
	$(BIOME) check --write

bench: .venv-bench/bench.stamp
	.venv-bench/bin/python -m benchmarks $(ARGS)

# Torch pins its own CUDA libraries, which differ by platform, so they are left out.
constraints: check-python
	$(PYTHON) -m venv --clear .venv-pins
	.venv-pins/bin/python -m pip install --quiet "$$(grep '^torch==' constraints.txt)" ".[dev,bench]"
	.venv-pins/bin/python -m pip freeze --all --exclude pip --exclude steplog > .venv-pins/frozen
	grep '^#' constraints.txt > .venv-pins/pins
	sed -E 's/\+.*//; /^nvidia-ml-py/!{/^(nvidia|cuda|triton)/d;}' .venv-pins/frozen >> .venv-pins/pins
	mv .venv-pins/pins constraints.txt
	rm -r .venv-pins

# One stamp for each extra of pyproject.toml.
.venv/%.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing steplog[$*] into .venv. PyTorch is large, so the first time takes minutes."
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	@touch $@

node_modules/biome.stamp: package.json package-lock.json
	@command -v npm >/dev/null || { \
	  echo "Biome, which checks the JavaScript and CSS, is installed with npm, and there is none."; \
	  echo "Install Node.js with npm, for example: apt-get install npm, or: brew install node"; \
	  exit 1; } >&2
	npm ci --ignore-scripts --no-audit --no-fund
	@touch $@

# The peers have an environment of their own, so that the tests cannot come to need them.
.venv-bench/bench.stamp: pyproject.toml constraints.txt | .venv-bench/bin/pip
	@echo "Installing steplog[bench] into .venv-bench. The first time takes minutes."
	.venv-bench/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[bench]"
	@touch $@

# PyPI has no small build of torch 2.4, and conda-forge has one for the CPU.
.venv-oldest/oldest.stamp: pyproject.toml constraints-oldest.txt
	@command -v micromamba >/dev/null || { \
	  echo "The oldest Python and PyTorch are installed with micromamba, and there is none."; \
	  echo "Install it from conda-forge, or with: brew install micromamba"; \
	  exit 1; } >&2
	@echo "Installing the oldest supported releases into .venv-oldest, which takes 3 GB."
	rm -rf .venv-oldest
	micromamba create --quiet --yes --prefix "$(OLDEST)" --override-channels --channel conda-forge \
	  python=3.10 pip 'pytorch=2.4.1=cpu*' numpy=1.26.4 'setuptools<81'
	.venv-oldest/bin/python -m pip install --quiet --no-compile --requirement constraints-oldest.txt \
	  --editable ".[accelerate,demo,lightning,mlflow,tensorboard,transformers,wandb]"
	.venv-oldest/bin/python -m pip install --quiet --no-deps --target .venv-oldest/accelerate \
	  accelerate==1.0.0
	@touch $@

$(BIN)/pip .venv-bench/bin/pip:
	@$(MAKE) --no-print-directory check-python
	$(PYTHON) -m venv $(@:/bin/pip=)

check-python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
	  echo "The pins in constraints.txt need Python 3.11 or newer, but" \
	    "'$(PYTHON) --version' says: $$($(PYTHON) --version 2>&1)"; \
	  echo "Name another one, for example: make demo PYTHON=python3.12"; \
	  exit 1; } >&2
