PYTHON ?= python3
BIN := .venv/bin
# Compiling all of torch to bytecode would take as long as the rest of the install, so Python keeps what it imports.
INSTALL := $(BIN)/pip install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE
# The two workers share the cores, so their threads must not spin, and a pool of compilers would only queue.
PYTEST := OMP_WAIT_POLICY=PASSIVE TORCHINDUCTOR_COMPILE_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal
# The GPU machine has no network, so `make gpu` installs nothing and uses the Python that is there.
IN_PLACE := PYTHONPATH=$(CURDIR):$(CURDIR)/kernels:$$PYTHONPATH

.PHONY: demo test test-all lint bench gpu notebooks

demo: .venv/runs
	$(BIN)/python -m pure_embed.examples.ratings $(FILE)

test: .venv/develops
	$(PYTEST) -m "not exhaustive"

test-all: .venv/develops
	$(PYTEST)

lint: .venv/develops
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/develops
	@# Only a contender: where it has no wheel, its section says so.
	-$(INSTALL) jax
	$(BIN)/python -m benchmarks $(SECTIONS)

notebooks: .venv/develops
	PATH=$(CURDIR)/$(BIN):$$PATH jupyter execute --inplace notebooks/*.ipynb

gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'there is no GPU'"
	$(IN_PLACE) $(PYTHON) -m pytest -q -m gpu
	$(IN_PLACE) PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --error-exitcode 1 \
		$(PYTHON) -m pytest -q -m gpu tests/test_kernels.py tests/test_operators.py -k "mixed_tables or hot_rows or tampered"
	$(IN_PLACE) $(PYTHON) -m benchmarks gpu

.venv/runs: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) torch==2.13.0 -e .
	touch $@

.venv/develops: .venv/runs
	$(INSTALL) -e ".[dev]"
	@# Only oracles: where they have no wheel, the tests that need them skip.
	-$(INSTALL) --no-deps fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0
	touch $@
