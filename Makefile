# `make demo` and `make test` set up a fresh machine. Everything they install goes into .venv,
# apart from the Debian packages that `make test` needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
# A MovieLens ratings file for the demo; without one it generates sequences.
RATINGS ?=
# Further arguments for pytest, such as a file or `-k name`.
TESTS ?=
# Files from benchmarks/record.py, for `make figures` to merge.
PIECES ?=

export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(JOBS)
# uv installs no bytecode, so with this set every process would compile PyTorch's sources anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo install test test-cpp test-python lint format reference figures

# Nobody should wait for kernels that this machine cannot run.
demo: export FUSEGRAD_CUDA ?= NATIVE
demo: install
	python -m fusegrad info
	python examples/hstu --preset demo $(if $(RATINGS),--ratings "$(RATINGS)")

test: test-cpp test-python

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv
	UV_NATIVE_TLS=1 $(BIN)/uv pip install --quiet --python $(BIN)/python \
	  --requirements pyproject.toml --all-extras scikit-build-core cmake ninja
	touch $@

# Without build isolation the build folder can be reused, so a second run is quick.
install: $(VENV)/ready
	$(BIN)/pip install --no-build-isolation --no-deps -Cbuild-dir=build/wheel \
	  -Ccmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON .

test-python: install
	python -m pytest --quiet --numprocesses $(JOBS) --dist worksteal $(TESTS)

test-cpp: $(VENV)/ready
	test -e /usr/include/gtest/gtest.h || tools/apt-install libgtest-dev
	cmake --preset sanitize
	cmake --build --preset sanitize
	ctest --preset sanitize --parallel $(JOBS)

CXX_FILES = $(shell git ls-files '*.h' '*.cpp' '*.cu')

# clang-tidy reads the bindings' compile commands, which `make install` leaves.
lint: $(VENV)/ready
	clang-format --dry-run --Werror $(CXX_FILES)
	ruff check
	ruff format --check
	mypy
	PYTHONPATH=python lint-imports --no-cache
	tools/tidy $(JOBS)

reference: install
	python tools/reference.py

figures: $(VENV)/ready
	python tools/figures.py $(PIECES)

format: $(VENV)/ready
	clang-format -i $(CXX_FILES)
	ruff format
	ruff check --fix
