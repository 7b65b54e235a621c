# Each target makes the virtual environment that it needs. PYTHON must be 3.12 or later.
PYTHON ?= $(firstword $(foreach name,python3 python3.12 python3.13 python3.14,\
	$(shell $(name) -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null && echo $(name))))
OLDEST_JAX := $(shell sed -n 's/^ *"jax>=\([0-9.]*\),.*/\1/p' pyproject.toml)

# CUDA 13 needs driver 580 or later. `make demo CUDA=` installs for the CPU alone.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| sed -n '1s/^\([0-9][0-9]*\)\..*/\1/p')
CUDA ?= $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo cuda13 || echo cuda12))
PLUGIN := $(or $(CUDA),cuda13)

# uv installs no bytecode, so with this set, each process that a test starts would compile JAX anew.
unexport PYTHONDONTWRITEBYTECODE

# On a GPU, each worker keeps the most memory that any of its tests took.
MAX_WORKERS := $(if $(DRIVER),4,16)
WORKERS ?= $(shell n=$$(getconf _NPROCESSORS_ONLN); echo $$((n < $(MAX_WORKERS) ? n : $(MAX_WORKERS))))

comma := ,
# $(call install,EXTRA) puts the project in .venv with that extra, and with CUDA's if there is a GPU.
install = .venv/bin/uv pip install --quiet --python .venv --editable '.[$(1)$(and $(1),$(CUDA),$(comma))$(CUDA)]'

.PHONY: demo test test-compile test-oldest test-slow test-transformers test-random memcheck lint docs clean

demo: .venv/.demo-$(CUDA)
	.venv/bin/xtrain train

# Every test is in exactly one of test, test-compile, test-slow and test-transformers.
test: .venv/.test-$(CUDA)
	.venv/bin/pytest --numprocesses $(WORKERS) --dist worksteal -m "not (lowering or ptxas or slow or transformers)"

# Lowers every kernel and assembles it with ptxas. That takes JAX's CUDA plugin, and so Linux, but no GPU.
test-compile: .venv/.plugin-$(PLUGIN)
	.venv/bin/pytest --numprocesses $(WORKERS) --dist loadgroup -m "lowering or ptxas"

# The same on the oldest JAX, with the tests of its own faults and of what imports only there.
test-oldest: .venv-oldest/.test-$(PLUGIN)
	JAX_PLATFORMS=cpu .venv-oldest/bin/pytest --numprocesses $(WORKERS) --dist loadgroup -m "lowering or ptxas or oldest"

# Whole runs (killed, on a full disk, in two processes, fine-tuning), the longest tests in the interpreter,
# the notebooks, and the built package.
test-slow: .venv/.test-$(CUDA) .venv/.notebooks-$(CUDA)
	.venv/bin/pytest --numprocesses 2 --dist worksteal -m "slow and not (lowering or ptxas or transformers)"

# Loading, computing and exporting, against both major versions of transformers.
test-transformers: .venv/.test-$(CUDA) .venv-transformers/.installed .venv-transformers-4/.installed
	TRANSFORMERS_PYTHON=$(CURDIR)/.venv-transformers/bin/python .venv/bin/pytest --numprocesses 2 --dist loadfile -m transformers
	TRANSFORMERS_PYTHON=$(CURDIR)/.venv-transformers-4/bin/python .venv/bin/pytest --numprocesses 2 --dist loadfile -m transformers

# Random calls of every op, for as long as asked: `make test-random SECONDS=3600 SEED=7 ONLY=attention`.
SECONDS ?= 300
test-random: .venv/.test-$(CUDA)
	XTRAIN_RANDOM_SECONDS='$(SECONDS)' XTRAIN_RANDOM_SEED='$(SEED)' XTRAIN_RANDOM_ONLY='$(ONLY)' \
		.venv/bin/pytest tests/contract/test_random_calls.py

# XLA's own allocators hand out parts of large blocks, inside which no access is out of bounds.
MEMCHECK = XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async TF_CPP_MIN_LOG_LEVEL=2 \
	XLA_FLAGS="--xla_multiheap_size_constraint_per_heap=1 --xla_gpu_enable_triton_gemm=false --xla_gpu_autotune_level=0" \
	compute-sanitizer --tool memcheck --kernel-name kns=mosaic --padding 256 --report-api-errors no \
	--target-processes application-only --launch-timeout 600 --error-exitcode 1

# On Hopper, with the CUDA toolkit. TESTS may name some.
memcheck: .venv/.test-$(CUDA)
	$(MEMCHECK) .venv/bin/python tests/support/read_past_the_end.py | grep "Invalid __global__ read"
	$(MEMCHECK) .venv/bin/pytest $(TESTS)

lint: .venv/.lint-$(CUDA)
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/pyright --pythonpath .venv/bin/python

# Rewrites the pages that are generated: the API reference, and the recorded figures.
docs: .venv/.demo-$(CUDA)
	.venv/bin/python -m docs.build_api
	.venv/bin/python -m benchmarks --docs

clean:
	rm -rf .venv .venv-*

.venv/bin/uv:
	@test -n "$(PYTHON)" || { echo "Python 3.12 or later is needed. Name one: make PYTHON=/path/to/python"; exit 1; }
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet uv

.venv/.demo-$(CUDA): pyproject.toml | .venv/bin/uv
	$(call install,)
	@touch $@

.venv/.test-$(CUDA) .venv/.lint-$(CUDA) .venv/.notebooks-$(CUDA): .venv/.%-$(CUDA): pyproject.toml | .venv/bin/uv
	$(call install,$*)
	@touch $@

.venv/.plugin-$(PLUGIN): .venv/.test-$(CUDA)
	.venv/bin/uv pip install --quiet --python .venv --editable '.[$(PLUGIN)]'
	@touch $@

.venv-oldest/.test-$(PLUGIN): pyproject.toml | .venv/bin/uv
	.venv/bin/uv venv --quiet --allow-existing --python .venv/bin/python .venv-oldest
	.venv/bin/uv pip install --quiet --python .venv-oldest --editable '.[test,$(PLUGIN)]' jax==$(OLDEST_JAX)
	@touch $@

# torch only serves the comparisons with transformers, on the CPU and in a process of its own. pip installs
# it, since pip prefers a CPU build (gigabytes smaller) wherever its configuration offers one.
TORCH_PYTHON ?= $(or $(shell .venv/bin/uv python find --no-project --no-python-downloads 3.11 2>/dev/null),.venv/bin/python)
.venv-torch/.installed: | .venv/bin/uv
	.venv/bin/uv venv --quiet --no-project --allow-existing --python $(TORCH_PYTHON) .venv-torch
	.venv/bin/python -m pip --python .venv-torch install --quiet --no-compile torch==2.13.0
	@touch $@

# Both environments import that one torch, through a .pth file. peft's dependencies would bring a second.
site_packages = $$($(1)/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
.venv-transformers/.installed: TRANSFORMERS = 5.*
.venv-transformers-4/.installed: TRANSFORMERS = 4.57.*
.venv-transformers/.installed .venv-transformers-4/.installed: .venv-torch/.installed
	.venv/bin/uv venv --quiet --no-project --allow-existing --python .venv-torch/bin/python $(@D)
	.venv/bin/uv pip install --quiet --python $(@D) 'transformers==$(TRANSFORMERS)' jinja2 psutil lm-eval
	.venv/bin/uv pip install --quiet --python $(@D) --no-deps peft accelerate
	echo "$(call site_packages,.venv-torch)" > "$(call site_packages,$(@D))/torch.pth"
	@touch $@
