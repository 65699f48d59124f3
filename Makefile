# Every target first builds .venv. `make install EXTRA=cuda` builds it for GPUs.
PYTHON ?= python3
EXTRA ?= cpu
BIN := .venv/bin
INSTALLED := .venv/installed-$(EXTRA)
GPU_LIBRARIES := .venv/installed-gpu-libraries
# A file's tests share their servers, so each file stays in one process. ARGS='-n 0' runs them all in one.
PYTEST := $(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder

.PHONY: run install test test-all lint e2e bench gpu-check kind

run: install
	$(BIN)/baton up $(ARGS)

install: $(INSTALLED)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Baton needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

$(INSTALLED): pyproject.toml CMakeLists.txt $(shell find lib/baton/kernels/cpu/csrc lib/baton/protocol/csrc -type f) | $(BIN)/python
ifeq ($(EXTRA),cpu)
	sh scripts/install-torch.sh $(BIN)/python
endif
	$(BIN)/python -m pip install --quiet --editable '.[$(EXTRA),dev]'
	touch $@

# Only the tests need these on a CPU, and Triton alone takes 700 MB.
$(GPU_LIBRARIES): $(INSTALLED)
ifeq ($(EXTRA) $(shell uname -s),cpu Linux)
	@# Without its CUDA dependencies: the tests check our calls against its signatures.
	$(BIN)/python -m pip install --quiet --no-deps "$$(grep -o 'flashinfer-python==[^"]*' pyproject.toml)"
	@# The release that torch's CUDA build brings. The tests interpret and compile our kernels with it.
	$(BIN)/python -m pip install --quiet --no-deps triton==3.7.1
endif
	touch $@

test: $(GPU_LIBRARIES)
	$(PYTEST) -m 'not slow and not e2e' $(ARGS)

test-all: lint
	$(PYTEST) -m 'not e2e' $(ARGS)

lint: $(GPU_LIBRARIES)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

e2e: install
	$(BIN)/pytest -m e2e tests/e2e $(ARGS)

bench: install
	$(BIN)/python -m benchmarks.run $(if $(URL),--url '$(URL)') $(if $(PEERS),--peers '$(PEERS)') $(ARGS)

# The only target that builds .venv for GPUs unasked. ARGS=--dry-run needs no card.
gpu-check:
	$(MAKE) install EXTRA=$(if $(findstring --dry-run,$(ARGS)),$(EXTRA),cuda)
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

kind: install
	scripts/kind.sh
