PYTHON ?= python3
VENV := .venv
RUN := PATH="$(CURDIR)/$(VENV)/bin:$$PATH"

LOWEST_TORCH := $(VENV)/torch-2.11.0

.PHONY: setup demo test test-gpu test-pretend-gpu test-lowest-torch lint

setup: $(VENV)/.installed

$(VENV)/.installed: requirements.txt setup.py
	$(PYTHON) -m venv $(VENV)
	DS_BUILD_OPS=0 $(VENV)/bin/pip install --quiet --requirement requirements.txt --editable .
	touch $@

demo: setup
	$(RUN) deepspeed launch/train.py --deepspeed ds_configs/zero3.json

test: setup
	$(RUN) pytest --numprocesses 2

test-gpu: setup
	$(RUN) pytest -m gpu

# Needs g++ and the CPU build of torch.
test-pretend-gpu: setup
	$(RUN) PRETEND_GPUS=2 python -m tests.pretend_gpu pytest -m gpu --numprocesses 2

$(LOWEST_TORCH)/.installed: $(VENV)/.installed
	rm -rf $(LOWEST_TORCH) && mkdir $(LOWEST_TORCH)
	grep -vE '^(torch|triton)==' requirements.txt > $(LOWEST_TORCH)/constraints.txt
	$(VENV)/bin/pip install --quiet --no-compile --target $(LOWEST_TORCH) --constraint $(LOWEST_TORCH)/constraints.txt torch==2.11.0
	touch $@

test-lowest-torch: $(LOWEST_TORCH)/.installed
	$(RUN) PYTHONPATH="$(CURDIR)/$(LOWEST_TORCH)" pytest --numprocesses 2 tests/data tests/model/test_scorer.py tests/engine tests/training

lint: setup
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports --no-cache --no-logo
