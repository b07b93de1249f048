PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: run test lint bench gpu setup

run: $(READY)
	$(BIN)/sparsegnn train

# One thread for each of the test processes; tests of threading set their own count.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --dist worksteal $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

gpu: $(READY)
	PYTHON=$(BIN)/python .ci/gpu $(ARGS)

setup: $(READY)

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt -e .
	@# CUDA builds of torch bring their own Triton. Beside a CPU build, its interpreter tests the GPU kernels.
	[ "$$(uname)" != Linux ] || $(BIN)/pip show --quiet triton 2>/dev/null || $(BIN)/pip install --quiet triton==3.6.0
	touch $@
