PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
TARGETS := tests/model/triton/test_targets.py

.PHONY: demo quick test targets fuzz gpu lint format benchmark constraints

demo: $(INSTALLED)
	@$(BIN)/tepals demo $(ARGS)

# The Hub's cache is hidden, so that a test which needs a download fails here even on a machine that has the model.
quick: lint
	HF_HUB_OFFLINE=1 HF_HUB_CACHE=/dev/null $(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m "not slow" $(ARGS)

# Tests often wait for other processes, so three workers suit two cores.
test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder --ignore $(TARGETS) $(ARGS)

# Compiles every GPU kernel for five cards, and rehearses `make gpu`. It is all compiling, so it runs apart.
targets: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses 2 $(TARGETS) $(ARGS)

# The property tests, with fresh random cases and 200 times as many.
fuzz: $(INSTALLED)
	FUZZ=1 $(BIN)/python -m pytest --numprocesses auto --timeout 0 -m hypothesis $(ARGS)

# Needs no .venv, network or weights: CONTRIBUTING.md says what it does need.
gpu:
	PYTHONPATH=src:$(PYTHONPATH) $(PYTHON) -m benchmarks.gpu $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

benchmark: $(INSTALLED)
	$(BIN)/python -m benchmarks.swarm $(ARGS)

# Pins what .venv holds now. torch's pin drops its build, such as +cpu, so that any machine can meet it.
constraints:
	$(BIN)/pip freeze --all --exclude pip --exclude-editable | sed 's/+.*//' > constraints.txt

# pip gets no input, so that lines piped to `make demo` reach the chat.
$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Tepals needs Python 3.11 or later: set PYTHON")'
	@echo "Installing into .venv; the first time takes a few minutes" >&2
	@$(PYTHON) -m venv .venv
	@$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[all,dev]' </dev/null >&2
	@touch $@
