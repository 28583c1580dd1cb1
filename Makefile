# Each target first sets up what it needs, in .venv.

PYTHON ?= python3
BIN := .venv/bin

# Where there is a GPU, add the CuPy build for its driver: ",cuda12" or ",cuda13".
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\(1[23]\)\..*/,cuda\1/p' | head -n 1)

.PHONY: demo test lint bench wheel bytecode

demo: .venv/has-demo bytecode
	$(BIN)/python docs/examples/ppo_cartpole.py

# Some tests need a GPU to themselves, so where there is one they run one at a time.
test: .venv/has-dev bytecode
	$(BIN)/python -m pytest $(if $(CUDA),,--numprocesses=2 --dist=worksteal)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

bench: .venv/has-bench bytecode
	$(BIN)/python benchmarks/publish.py

wheel: $(BIN)/pip
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .

# As an installed wheel has. Where Python may not write it, each actor would compile afresh.
bytecode: | $(BIN)/pip
	@$(BIN)/python -m compileall -q actorlite transports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("actorlite needs Python 3.11 or later. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*$(CUDA)]"
	@touch $@
