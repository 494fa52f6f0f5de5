PYTHON ?= python3
BIN := .venv/bin
BIOME := node_modules/.bin/biome
LOOPBACK := $(if $(filter Darwin,$(shell uname -s)),lo0,lo)

.PHONY: help demo test lint format bench constraints check-python

help:
	@echo "make demo         train on scikit-learn's digits on 2 ranks"
	@echo "make test         run the tests"
	@echo "make lint         run ruff, mypy, import-linter and Biome (which needs npm)"
	@echo "make format       format the Python, JavaScript and CSS"
	@echo "make bench        measure steplog beside its peers"
	@echo "make constraints  pin the newest release of each dependency but torch"

demo: .venv/demo.stamp
	OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=$(LOOPBACK) $(BIN)/torchrun --nproc-per-node=2 \
	  --standalone --local-addr=127.0.0.1 examples/digits.py

test: .venv/dev.stamp
	$(BIN)/pytest -n 2 $(ARGS)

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

$(BIN)/pip .venv-bench/bin/pip:
	@$(MAKE) --no-print-directory check-python
	$(PYTHON) -m venv $(@:/bin/pip=)

check-python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
	  echo "steplog needs Python 3.11 or newer, but '$(PYTHON) --version' says:" \
	    "$$($(PYTHON) --version 2>&1)"; \
	  echo "Name another one, for example: make demo PYTHON=python3.12"; \
	  exit 1; } >&2
