# make sweep [GPU=sm86] [WORKLOAD=gemma3-12b]    tune on the local GPU; with none, compile for sm86
# make test                                      run the tests
# make lint                                      run ruff, mypy and import-linter
# make tritons                                   compile the kernels under the oldest and newest Triton, and compare
# make vllm [VLLM=0.35.0] [TESTS=words]          run real vLLM engines on the CPU, and compare with transformers
# Each builds its virtual environment first, where needed.

VENV ?= .venv
BIN := $(VENV)/bin
PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)
NEW_VENV = $(or $(PYTHON),$(error Python 3.11 or later is needed: install it, or name it with PYTHON=)) -m venv
GPU ?= $(shell $(BIN)/python -c 'from autotune.devices import local_gpus; print("" if local_gpus() else "sm86")')
TRITONS := .venv-tritons/3.6.0 .venv-tritons/3.9.0
VLLM ?= 0.36.0

.PHONY: sweep test lint tritons vllm

sweep: $(VENV)/.installed
	$(BIN)/autotune sweep $(WORKLOAD) $(addprefix --gpu ,$(GPU))

test: $(VENV)/.installed-test
	$(BIN)/pytest -n 2

lint: $(VENV)/.installed-test $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

tritons: $(VENV)/.installed $(addsuffix /.installed,$(TRITONS))
	$(BIN)/python .ci/tritons.py $(TRITONS)

# Many processes import vLLM, so they must share its bytecode.
vllm: .venv-vllm/$(VLLM)/.installed
	PYTHONPATH=$(CURDIR)/$(<D) PYTHONDONTWRITEBYTECODE= TRITON_INTERPRET=1 \
		.venv-vllm/bin/python -m pytest tests/integrations/test_vllm_engine.py tests/integrations/test_vllm_moe.py -k '$(TESTS)'

.venv-vllm/%/.installed: .venv-vllm/.installed
	.venv-vllm/bin/pip install --no-deps --no-compile --upgrade --target $(@D) vllm==$*
	touch $@

.venv-vllm/.installed: pyproject.toml .ci/vllm-requirements.txt
	$(NEW_VENV) $(@D)
	$(@D)/bin/pip install --no-compile --requirement .ci/vllm-requirements.txt --editable .
	touch $@

# Each by itself, since torch pins its own.
.venv-tritons/%/.installed: | $(BIN)/pip
	$(BIN)/pip install --no-deps --upgrade --target $(@D) triton==$*
	touch $@

$(BIN)/pip:
	$(NEW_VENV) $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[$*]'
	touch $@ $(VENV)/.installed
