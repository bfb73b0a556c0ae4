# `make demo` and `make test` set up everything they need, in .venv.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
export MAX_JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

.PHONY: build demo test lint benchmark sanitize stress clean

build: .venv/installed
	$(BIN)/python setup.py --quiet build_ext --inplace

demo: build
	$(BIN)/python examples/demo.py

test: build
	$(BIN)/python -m pytest

lint: .venv/installed
	bash .ci/lint

benchmark: build
	$(BIN)/python benchmarks/run.py --output output/benchmark.json $(if $(DATA),--data "$(DATA)")

sanitize: build
	bash tests/sanitize

stress: build
	$(BIN)/python -m pytest --stress 20 -k 'random or malformed or stress'
	bash tests/sanitize_cpu --stress 5

clean:
	rm -rf build torch_ops/*.so

# The .pth file makes the checkout importable, without the full rebuild of `pip install -e`.
.venv/installed: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --requirement requirements-dev.txt
	echo '$(CURDIR)' > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/torch_ops.pth"
	touch $@
