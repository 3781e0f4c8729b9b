PYTHON ?= python3
TORCH ?= 2.13.0
BIN := .venv/bin
# Compiling all of torch to bytecode would take as long as the rest of the install, so Python keeps what it imports.
INSTALL := $(BIN)/pip install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE
# The two workers share the cores, so their threads must not spin, and a pool of compilers would only queue.
ONE_THREAD := OMP_WAIT_POLICY=PASSIVE TORCHINDUCTOR_COMPILE_THREADS=1
PYTEST := $(ONE_THREAD) $(BIN)/pytest -q -n 2 --dist worksteal
# The GPU machine has no network, so `make gpu` installs nothing and uses the Python that is there.
IN_PLACE := PYTHONPATH=$(CURDIR):$(CURDIR)/kernels:$$PYTHONPATH PYTHONUNBUFFERED=1
GENERATORS ?= states steps derivatives data graphs
MINUTES ?= 10
SEED ?= 0
RESULTS ?= gpu-results
SIMULATOR ?= ../shared/gpu_sim/run
QUICK_ON_THE_SIMULATOR := runs_of_any_size or offsets or wait or logs or capture or tampered

# $(call stage,NAME,SECONDS,COMMAND,VARIABLES) writes the command's output to a file as it comes, and notes a failure.
stage = { $(IN_PLACE) $(4) timeout -k 5 $(2) $(3) || echo "$(1) failed" >> $(RESULTS)/failed; } 2>&1 | tee $(RESULTS)/$(1).txt

.PHONY: demo test test-all explore lint bench gpu gpu-sim gpu-sim-quick docs notebooks

demo: .venv/runs
	$(BIN)/python -m pure_embed.examples.ratings $(FILE)

test: .venv/develops
	$(PYTEST) -m "not exhaustive" --durations=15

test-all: .venv/develops
	$(PYTEST)

explore: .venv/develops
	for each in $(GENERATORS); do $(ONE_THREAD) $(BIN)/python tests/support/explore.py $$each --minutes $(MINUTES) --seed $(SEED) || exit; done

lint: .venv/develops
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/develops
	@# Only contenders: where one has no wheel, the rest run without it.
	-$(INSTALL) jax
	-$(INSTALL) faiss-cpu
	-$(INSTALL) optuna
	-$(INSTALL) implicit
	$(BIN)/python -m benchmarks $(SECTIONS)

docs: .venv/runs
	$(INSTALL) -e ".[docs]"
	$(BIN)/sphinx-build -q -W -c docs . site
	cp site/README.html site/index.html

notebooks: .venv/develops
	PATH=$(CURDIR)/$(BIN):$$PATH jupyter execute --inplace notebooks/*.ipynb

# Each stage runs whether or not the last one passed. The limits, in seconds, add up to less than ten minutes.
gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'there is no GPU'"
	mkdir -p $(RESULTS) && rm -f $(RESULTS)/failed
	$(call stage,smoke,50,$(PYTHON) -m pytest -q -m gpu tests/kernels/test_cuda.py -k "runs_of_any_size")
	$(call stage,benchmark,170,$(PYTHON) -m benchmarks gpu)
	$(call stage,published,70,$(PYTHON) -m benchmarks gpu_published)
	$(call stage,tests,210,$(PYTHON) -m pytest -v -m gpu -n $(shell nproc) --dist worksteal,$(ONE_THREAD))
	$(call stage,sanitizer,80,compute-sanitizer --tool memcheck --error-exitcode 1 $(PYTHON) -m pytest -v -m gpu \
		tests/kernels/test_operators.py tests/kernels/test_cuda.py -k "tampered or runs_of_any_size",PYTORCH_NO_CUDA_MEMORY_CACHING=1)
	@! cat $(RESULTS)/failed 2>/dev/null

gpu-sim: .venv/develops
	$(ONE_THREAD) $(SIMULATOR) pytest -q -n 2 --dist worksteal -m gpu
	$(ONE_THREAD) SIM_BACKWARDS=1 $(SIMULATOR) pytest -q -n 2 --dist worksteal -m gpu

gpu-sim-quick: .venv/develops
ifeq ($(wildcard $(SIMULATOR)),)
	@echo "There is no simulator of a GPU at $(SIMULATOR), so the CUDA tests are skipped."
else
	$(ONE_THREAD) $(SIMULATOR) pytest -q -n 2 --dist worksteal -m "gpu and not exhaustive" \
		tests/kernels/test_cuda.py tests/kernels/test_operators.py -k "$(QUICK_ON_THE_SIMULATOR)"
endif

.venv/torch-$(TORCH):
	$(PYTHON) -m venv .venv
	rm -f .venv/torch-*
	touch $@

.venv/runs: pyproject.toml .venv/torch-$(TORCH)
	$(INSTALL) torch==$(TORCH) -e .
	touch $@

.venv/develops: .venv/runs
	$(INSTALL) torch==$(TORCH) $(if $(filter 2.13.0,$(TORCH)),"triton==3.7.1; sys_platform == 'linux'") -e ".[dev]"
	@# Only oracles: where they have no wheel, the tests that need them skip.
	-$(INSTALL) --no-deps fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0
	touch $@
