PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP ?= $(BIN)/python -m pip
INSTALLED := $(VENV)/.installed

.PHONY: install demo test test-browser test-portable test-slow test-stub-gpu lint docs bench gpu-check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py CMakeLists.txt $(shell find csrc -type f)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) install $(PIP_FLAGS) --editable ".[test]"
	touch $@

demo: install
	$(BIN)/python -m sdm_fast.train

BROWSER_TESTS := tests/review/test_page.py

# These run several processes at once, whose idle OpenMP and BLAS threads would spin on the others' cores.
PARALLEL_TESTS := test test-browser test-slow test-stub-gpu test-portable gpu-builds clang-build
$(PARALLEL_TESTS): export OMP_WAIT_POLICY = PASSIVE
$(PARALLEL_TESTS): export OPENBLAS_NUM_THREADS = 1

test: install
	$(BIN)/python -m pytest -q -n 2 --dist loadgroup -m "not slow and not gpu_build and not portable" --ignore $(BROWSER_TESTS)

test-browser: install
	$(BIN)/python -m pytest -q -n 2 --dist loadgroup -m "not slow" $(BROWSER_TESTS)

test-portable: install
	$(BIN)/python -m pytest -q tests/portable

test-slow: install
	$(BIN)/python -m pytest -q -n 2 -m slow

test-stub-gpu: install
	$(BIN)/python -m tests.stub_gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: install
	$(BIN)/python -m docs.generate_reference

# PHOTOS is a directory of photos, and FEATURES a .npz file for bench.variants. Both are optional.
bench: install
	$(BIN)/python -m pytest -q bench
	$(BIN)/python -m bench.dispatch
	$(BIN)/python -m bench.sweep
	$(BIN)/python -m bench.variants $(FEATURES)
	$(BIN)/python -m bench.step
	$(BIN)/python -m bench.own_data
	$(BIN)/python -m bench.scale
	$(BIN)/python -m bench.head
	$(if $(PHOTOS),$(BIN)/python -m bench.inference $(PHOTOS))
	$(BIN)/python -m bench.render

# This must work offline, so it does not depend on `install`. Without a .venv, $(PYTHON) must have the dependencies.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m bench.gpu_check

# Builds the module with Clang and tests its kernels, compiles the CPU kernels for aarch64, and the GPU kernels for
# a T4 and an H100. Runs the GPU kernels in Triton's interpreter and under sanitizers. Nothing is installed.
# On Debian this needs the packages clang, libomp-dev and g++-aarch64-linux-gnu.
# MAKEFLAGS is cleared because ninja cannot use the job server of every version of make.
CMAKE = MAKEFLAGS= PATH="$(abspath $(BIN)):$$PATH" cmake
CONFIGURE = $(CMAKE) -S . -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release

.PHONY: other-builds gpu-builds clang-build aarch64-build
other-builds: gpu-builds clang-build aarch64-build

gpu-builds: install
	$(BIN)/python -m pytest -q -m "gpu_build and not slow" tests/kernels tests/csrc tests/ops

clang-build: install
	$(CONFIGURE) -B build/clang -DCMAKE_CXX_COMPILER=clang++ -DSDM_FAST_CUDA=off \
		-DPython_EXECUTABLE="$(abspath $(BIN))/python" -Dpybind11_DIR="$$($(BIN)/python -m pybind11 --cmakedir)"
	$(CMAKE) --build build/clang
	$(BIN)/python -m tests.ops.run_with_module build/clang -q -k "instruction_set or quantized_linear or int8 or cpu_training" tests/ops

aarch64-build: install
	$(CONFIGURE) -B build/aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DSDM_FAST_KERNELS_ONLY=ON \
		-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_FLAGS_RELEASE=-O1
	$(CMAKE) --build build/aarch64
