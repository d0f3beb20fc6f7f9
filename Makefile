# Each target sets up .venv first. With PYTHON=... it uses that environment, and installs nothing.
VENV := .venv
ifeq ($(origin PYTHON),command line)
SETUP :=
else
PYTHON := $(VENV)/bin/python
SETUP := $(VENV)/.ready
endif

# cu13 for a CUDA 13 build of torch; cu12 for CUDA 12, and for its NVRTC when torch has no CUDA.
EXTRA = $$($(PYTHON) -c "import torch; print('cu' + (torch.version.cuda or '12').split('.')[0])")

# Where a driver for CUDA 12 gets its torch, since pip's own is built for CUDA 13. Else it is empty.
TORCH_INDEX ?= $(shell python3 -I cupy_kernels/runtime/driver.py)

.PHONY: demo test oldest fuzz sanitize bench figures lint reference wheel git-install setup

demo: $(SETUP)
	$(PYTHON) -m examples.demo

# ARGS go to pytest. The tests run in parallel where pytest-xdist is installed.
test: $(SETUP)
	$(PYTHON) -m pytest $$($(PYTHON) -c "import xdist; print('-n auto --maxprocesses 14 --dist worksteal')" 2>/dev/null) $(ARGS)

# Some of the tests again, on the oldest releases that pyproject.toml admits. ARGS choose others.
oldest: $(SETUP)
	$(PYTHON) -m tests.oldest $(ARGS)

# All of torch's samples, 10,000 new random programs, and each kernel for each architecture.
# SEED=... repeats a run.
SEED := $(shell date +%s)
fuzz: export FUZZ_SEED = $(SEED)
fuzz:
	@echo "SEED=$(SEED)"
	$(MAKE) test ARGS="tests/fusion/test_fuse_random_programs.py tests/fusion/test_opinfo.py tests/cards/test_plans.py $(ARGS)"

# Needs a GPU and compute-sanitizer. make sanitize ARGS="--tools racecheck"; see ARGS=--help.
sanitize: $(SETUP)
	$(PYTHON) -m tests.sanitize $(ARGS)

# make bench ARGS="planar --model path/to/model.py"; see ARGS=--help.
bench: $(SETUP)
	$(PYTHON) -m benchmarks $(ARGS)

# Writes the manual's figures. ARGS=benchmarks/results/latest.json first publishes that run.
figures: $(SETUP)
	$(PYTHON) -m benchmarks.figures $(ARGS)

lint: $(SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

reference: $(SETUP)
	$(PYTHON) -m tests.reference

wheel: $(SETUP)
	rm -rf build dist
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir dist .
	$(PYTHON) -m tests.installed dist/*.whl

# What is committed, as pip installs it from a repository.
git-install: $(SETUP)
	$(PYTHON) -m tests.installed "git+file://$(CURDIR)"

setup: $(SETUP)

# torch goes in first, since it decides the extra. timm comes without torchvision, which its models
# do not need and which would replace a CPU build of torch.
$(VENV)/.ready: pyproject.toml requirements-dev.txt
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet -c requirements-dev.txt torch $(addprefix --index-url ,$(TORCH_INDEX))
	$(PYTHON) -m pip install --quiet -r requirements-dev.txt
	extra=$(EXTRA) && $(PYTHON) -m pip install --quiet -r requirements-dev.txt -e ".[$$extra]"
	$(PYTHON) -m pip install --quiet --no-deps timm==1.0.32
	touch $@
