# Every target works from a fresh clone, given Python 3.11 and a C++20 compiler.

PYTHON ?= python3
# Empty: the demonstration model in the package.
MODEL ?=
PROMPT ?= $(if $(MODEL),What is the capital of France and what is it known for?,What is 418 + 267?)
# CI has version 22. Older ones take four times as long.
CLANG_TIDY ?= clang-tidy
# A Python of the same version as PYTHON, with PyTorch installed.
TORCH_PYTHON ?= $(PYTHON)
FUZZ_SECONDS ?= 120
# What `make test-cuda` runs on: real, or stand-in.
GPU ?= $(shell nvidia-smi -L > /dev/null 2>&1 && echo real || echo stand-in)
JOBS ?= $(shell nproc)

MAKEFLAGS += --no-print-directory
BIN := .venv/bin
STAMPS := .venv/stamps
# Last, so that the system's CMake and Ninja come first where they exist.
export PATH := $(PATH):$(CURDIR)/$(BIN)
export CCACHE_NOHASHDIR = 1
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(JOBS)

# The folders are listed too, so that removing a file also rebuilds.
LIBRARY_SOURCES := CMakeLists.txt python/CMakeLists.txt \
                   $(shell find cmake include src python/bindings)
CPP_FILES = $(shell find include src python/bindings tests examples bench -name '*.cpp' -o -name '*.cu' -o -name '*.h')
SITE_PACKAGES = $(shell echo $(CURDIR)/.venv/lib/python3*/site-packages)
# The C++ builds take nlohmann-json from the virtual environment, as the Python build does.
CMAKE_FLAGS = -DCMAKE_PREFIX_PATH=$(SITE_PACKAGES)
IN_PARALLEL = --numprocesses $(JOBS) --maxprocesses 8 --dist worksteal
ARM_FLAGS = $(CMAKE_FLAGS) '-UKleidiAI_*' $(if $(KLEIDIAI),-DKleidiAI_ROOT=$(KLEIDIAI))

BUILDS := $(addprefix build-,dev sanitize threads arm stand-in fuzz)

.PHONY: all run environment $(BUILDS) test test-cpp test-python test-sanitize test-threads test-oracle test-page \
        test-torch test-mpi test-arm test-cuda test-cuda-torch cuda-package gpu-bench gpu-report test-install fuzz lint \
        lint-cpp lint-python format bench bench-scaling bench-torch clean
# The steps share one virtual environment, and each is parallel within.
.NOTPARALLEL:

all: $(STAMPS)/abyssal

run: all
	$(BIN)/abyssal generate $(if $(MODEL),"$(MODEL)" --weights q4) --temperature 0 --max-tokens 200 -p "$(PROMPT)"

# What every target would otherwise install as it goes.
environment: $(addprefix $(STAMPS)/group-,build test lint bench oracle training cute browser)

$(BUILDS): build-%: $(STAMPS)/group-build
	cmake --preset $* $(if $(filter arm,$*),$(ARM_FLAGS),$(CMAKE_FLAGS))
	cmake --build --preset $*
build-stand-in: $(STAMPS)/group-cute

test: test-cpp test-python

test-cpp: build-dev
	ctest --preset dev --parallel $(JOBS)

test-python: all $(STAMPS)/group-test
	$(BIN)/pytest $(IN_PARALLEL)

test-sanitize: build-sanitize
	ctest --preset sanitize --parallel $(JOBS)

# GCC 12's ThreadSanitizer can't start under the address randomisation of newer kernels.
test-threads: build-threads
	setarch --addr-no-randomize ctest --preset threads --parallel $(JOBS)

# Needs Clang and its libFuzzer. What it finds is kept under build/fuzz.
fuzz: build-fuzz
	cd build/fuzz && printf '%s\n' config gguf model | xargs -P $(JOBS) -I NAME sh -c \
	    'mkdir -p corpus-NAME && tests/fuzz/fuzz_NAME -max_total_time=$(FUZZ_SECONDS) corpus-NAME'

# Compares token ids with transformers, and downloads a small model from the hub.
test-oracle: all $(STAMPS)/group-test $(STAMPS)/group-oracle $(STAMPS)/group-bench
	$(BIN)/pytest -m oracle

# The chat page. Needs `chromium` on the PATH.
test-page: all $(STAMPS)/group-test $(STAMPS)/group-browser
	$(BIN)/pytest -o addopts= tests/python/with_browser

# PyTorch devices, `abyssal.ops` and the training script.
WITH_TORCH = ABYSSAL_SITE_PACKAGES=$(SITE_PACKAGES) PYTHONPATH=$(CURDIR)/tests/python/with_torch/site $(TORCH_PYTHON)
test-torch: all $(STAMPS)/group-test $(STAMPS)/group-training
	$(WITH_TORCH) -m pytest -o addopts= tests/python/with_torch

# Needs Open MPI. The tests across network namespaces need root too, and skip without it.
test-mpi: all $(STAMPS)/group-test
	$(BIN)/pytest -o addopts= tests/python/with_mpi

# Under qemu, or natively on an Arm machine. KLEIDIAI= names the prefix of an installed copy.
test-arm: all $(STAMPS)/group-test build-arm
	ctest --test-dir build/arm --output-on-failure --no-tests=error -R kernels_share_no_code
	$(BIN)/pytest $(IN_PARALLEL) -o addopts= tests/python/on_arm

# Without a GPU, the kernels are compiled for CUDAARCHS (by default all) and then run on the stand-in.
test-cuda: gpu-bench cuda-package
ifeq ($(GPU),real)
	cmake --build --preset cuda
	ctest --preset cuda
else
	$(MAKE) build-stand-in
	ctest --preset stand-in --parallel $(JOBS)
endif
	$(CUDA_PACKAGE) $(PYTHON) -m pytest $(IN_PARALLEL) -o addopts= tests/python/with_gpu

# `abyssal.ops`. With a real GPU, TORCH_PYTHON's PyTorch must be built for CUDA.
test-cuda-torch: cuda-package
	$(CUDA_PACKAGE) $(TORCH_PYTHON) -m pytest -o addopts= -k cuda tests/python/with_torch/test_flash_mla.py \
	    tests/python/with_torch/test_indexer.py

# A second copy of the package, which a Python from outside the virtual environment finds first.
CUDA_PACKAGE = ABYSSAL_TEST_GPU=$(GPU) PYTHONPATH=$(CURDIR)/build/package-$(GPU):$(SITE_PACKAGES)
cuda-package: all $(STAMPS)/group-test $(STAMPS)/group-cute
	ABYSSAL_CUDA=$(if $(filter real,$(GPU)),ON,STAND_IN) $(BIN)/pip install --quiet --no-build-isolation \
	    --no-deps --upgrade --target build/package-$(GPU) . -C build-dir=build/python-$(GPU)

test-install: $(STAMPS)/group-build
	PYTHON=$(PYTHON) tests/install.sh $(CMAKE_FLAGS)

lint: lint-python lint-cpp

lint-python: all $(STAMPS)/group-lint $(STAMPS)/group-bench
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

# With trees of its own, so that it can run beside a build.
lint-cpp: all $(STAMPS)/group-lint $(STAMPS)/group-cute
	@echo clang-format
	@$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	cmake --preset dev -B build/lint/dev $(CMAKE_FLAGS)
	cmake --preset stand-in -B build/lint/stand-in $(CMAKE_FLAGS)
	cmake --preset arm -B build/lint/arm $(ARM_FLAGS)
	@$(BIN)/python tests/tidy.py --program $(CLANG_TIDY) --jobs $(JOBS) --database build/lint \
	    --trees build/lint/dev build/lint/stand-in build/python build/lint/arm \
	    --sources $(filter-out %.h,$(CPP_FILES))

format: $(STAMPS)/group-lint
	@$(BIN)/clang-format -i $(CPP_FILES)
	$(BIN)/ruff format

bench: all $(if $(PEER)$(BENCH_ARGS),$(STAMPS)/group-bench)
	$(BIN)/python bench/compare.py $(addprefix --peer ,$(PEER)) $(BENCH_ARGS)

bench-torch: all $(STAMPS)/group-oracle
	$(WITH_TORCH) bench/torch_device.py $(BENCH_ARGS)

bench-scaling: all
	cmake --preset dev $(CMAKE_FLAGS)
	cmake --build --preset dev --target abyssal_sums
	$(BIN)/python bench/scaling.py build/dev/bench/mpi/abyssal_sums $(BENCH_ARGS)

gpu-bench: $(STAMPS)/group-build
	cmake --preset cuda $(CMAKE_FLAGS)
	cmake --build --preset cuda --target abyssal_gpu_bench

# Only the report goes to standard output.
gpu-report:
	@$(MAKE) gpu-bench >&2
	@build/cuda/bench/cuda/abyssal_gpu_bench

clean:
	rm -rf build $(STAMPS)/abyssal

$(STAMPS)/venv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	@mkdir -p $(STAMPS) && touch $@

$(STAMPS)/group-%: pyproject.toml | $(STAMPS)/venv
	$(BIN)/pip install --quiet --group $*
	@touch $@

# Editable, so that a change to the Python files needs no rebuild. Type checkers look for the generated stub beside them.
$(STAMPS)/abyssal: $(STAMPS)/group-build $(LIBRARY_SOURCES)
	@echo "Building abyssal, which takes a few minutes the first time"
	$(BIN)/pip install --quiet --no-build-isolation --editable . \
	    -C build-dir=build/python -C cmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON
	cp build/python/python/_core.pyi python/abyssal/
	@touch $@
