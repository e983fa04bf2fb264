PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PYTEST := $(BIN)/python -m pytest -n auto --dist worksteal
C_SOURCES := $(wildcard src/narrowgemm/kernels/*/source/* tests/emulator/*.[ch])

.PHONY: run test test-gpu test-gpu-all lint format docs fuzz emulate sanitize asan install-check

run: $(READY)
	$(BIN)/narrowgemm bench --quick

test: $(READY)
	$(PYTEST)

test-gpu: $(READY)
	$(PYTEST) -m "gpu or hopper"

test-gpu-all: $(READY)
	$(PYTEST) -m "gpu or hopper" --every-case

# The tests on the oldest and on the newest torch and transformers that pyproject.toml allows, each
# in an environment of its own under $(VERSIONS). TESTS holds pytest's arguments. Delete an
# environment to pick up later releases.
VERSIONS ?= .venv-versions
TESTS ?= -n auto --dist worksteal
PINS_oldest = $(shell sed -nE 's/.*"(torch|transformers)>=([0-9.]+)".*/\1==\2/p' pyproject.toml)
PINS_newest = --upgrade torch transformers
.PHONY: test-versions test-oldest test-newest
test-versions: test-oldest test-newest

test-oldest test-newest: test-%: $(VERSIONS)/%/.ready
	$(VERSIONS)/$*/bin/python -m pytest $(TESTS)

$(VERSIONS)/%/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(PINS_$*) --editable '.[test]'
	touch $@

# The plugin in the real vLLM, on a CPU. Its environment lies over the main one, and adds vLLM's own
# wheel without the gigabytes of CUDA packages that it asks for. vLLM is slow to import, so bytecode
# is always cached.
VLLM ?= 0.36.0
VLLM_ENV := $(VERSIONS)/vllm-$(VLLM)
VLLM_PYTEST := PYTHONDONTWRITEBYTECODE= $(VLLM_ENV)/bin/python -m pytest tests/serving
PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
.PHONY: test-vllm test-vllm-quick
test-vllm: $(VLLM_ENV)/.ready
	$(VLLM_PYTEST)

test-vllm-quick: $(VLLM_ENV)/.ready
	$(VLLM_PYTEST) -m quick

$(VLLM_ENV)/.ready: $(READY) tests/serving/requirements.txt
	$(BIN)/python -m venv $(@D)
	$(BIN)/python $(PACKAGES) > "$$($(@D)/bin/python $(PACKAGES))/main.pth"
	$(@D)/bin/pip install --quiet --no-compile --requirement tests/serving/requirements.txt
	$(@D)/bin/pip install --quiet --no-compile --no-deps vllm==$(VLLM) xgrammar==0.2.9 \
	  apache-tvm-ffi==0.1.11 --editable . --editable tests/serving/testbed
	touch $@

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(C_SOURCES)

# The pages, and parts of pages, that are generated from the code.
docs: $(READY)
	PYTHONPATH=src $(BIN)/python tools/write_api.py
	PYTHONPATH=src $(BIN)/python tools/write_support_table.py

# 24 x 24 = 576 random products for each kernel. A Hopper card has nine kernels.
fuzz: $(READY)
	PROPERTY_CASES=24x24 $(PYTEST) tests/ops/test_properties.py -m "not emulated" --every-case

emulate: $(READY)
	EMULATE_CUDA=1 $(PYTEST) -m "emulated and not full_size"

SANITIZERS := memcheck racecheck synccheck
.PHONY: $(SANITIZERS)
sanitize: $(SANITIZERS)

# With its cache, torch's allocator would hide an overrun inside a larger block. The kernels that
# are left out are torch's and cuBLAS's. pytest-xdist's workers stall under compute-sanitizer, so
# each share of the tests has a process and a sanitizer of its own.
SHARES ?= 8
$(SANITIZERS): $(READY)
	seq $(SHARES) | PYTORCH_NO_CUDA_MEMORY_CACHING=1 OMP_NUM_THREADS=1 xargs -P $(SHARES) -I % \
	  compute-sanitizer --tool $@ --error-exitcode 1 --target-processes application-only \
	  --report-api-errors no --kernel-name-exclude 'regex=^(_Z|nvjet|sm[0-9])' \
	  $(BIN)/python -m pytest -m "sanitized and (gpu or hopper)" --every-case --share % $(SHARES) $(CHOICE)
# Under racecheck, cuBLAS's kernels fault if they are left out, and have hazards of their own if not.
racecheck: CHOICE := -k "not vendor"

# Python is not instrumented, so the runtime is loaded first, and C++'s for torch's exceptions.
asan: $(READY)
	CC="env -u LD_PRELOAD $(CC) -fsanitize=address -g1" ASAN_OPTIONS=detect_leaks=0 \
	  LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
	  $(PYTEST) --capture=sys -k "cpu.avx2 or cpu.portable"

install-check: $(READY)
	PYTHON=$(PYTHON) tests/check_install.sh

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
