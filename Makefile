PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin
READY := .venv/.ready

.PHONY: run test test-all test-oldest test-installed test-arm lint bench gpu setup

run: $(READY)
	$(BIN)/sparsegnn train

# One thread for each of the test processes; tests of threading set their own count. Many tests start a
# process, which without bytecode files would compile the package again.
test: $(READY)
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n auto --dist worksteal -m "not exhaustive" $(ARGS)

test-all:
	$(MAKE) test ARGS='-m "" $(ARGS)'

test-installed: $(READY)
	.ci/installed

test-oldest:
	.ci/oldest $(ARGS)

test-arm:
	.ci/arm $(ARGS)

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

$(READY): pyproject.toml requirements-dev.txt .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt -e .
	@# DGL is a peer and an oracle. Its last wheel is tagged for Python 3.11, and runs on later ones through ctypes.
	$(BIN)/pip install --quiet --no-deps --only-binary :all: --python-version 3.11 dgl==1.1.3 \
	  --target "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')" || echo "Going on without DGL"
	touch $@
