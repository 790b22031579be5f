# `make` alone lists the targets. docs/contributing.md says more about each.

PYTHON ?= python3
# Assigned, not defaulted: shells use some of these names (ENV is sh's start-up file).
ENV = venv
EDITION = en
SOLUTIONS = yes
BRANCH = main
PRESET =
MODEL =
LESSON =
WHEEL =
URL =
ARGS =

ifeq ($(ENV),venv)
PY := $(CURDIR)/.venv/bin/python
BIN := $(CURDIR)/.venv/bin
VENV := .venv/bin/pip
READY := .venv/.ready
else ifeq ($(ENV),active)
PY := $(shell $(PYTHON) -c "import sys; print(sys.executable)")
BIN := $(shell dirname "$(PY)")
READY := build/ready-$(firstword $(shell echo "$(PY)" | cksum))
else
$(error ENV must be venv or active)
endif

# Lessons' shell commands and JupyterLab's kernels must find this Python, not another.
export PATH := $(BIN):$(PATH)
export JUPYTER_PREFER_ENV_PATH := 1
RUN := "$(PY)" -m
FOLDER := notebooks$(if $(filter zh,$(EDITION)),/zh)

.PHONY: help setup lab execute test test-slow rehearse gpu-check validate refresh store translate \
	confirm offline bundle url bench

help:
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-10s %s\n", $$1, $$2 }' Makefile
	@echo
	@echo "Each target installs what it needs into .venv. ENV=active uses the active environment instead."
	@echo "LESSON=03 or LESSON=03,04 narrows a target. ARGS goes to pytest, JupyterLab or the benchmarks."

.venv/bin/pip:
	$(PYTHON) -m venv .venv

# The package goes in bare, so that it can choose the engine before pip would compile a CPU one.
$(READY)-lab $(READY)-dev: $(READY)-%: pyproject.toml | $(VENV)
	$(RUN) pip install --quiet --no-deps -e .
	"$(PY)" -c "import aidemo; aidemo.setup('$*')"
	@mkdir -p $(@D) && touch $@

setup: $(READY)-dev ## Install everything, with the llama.cpp that fits this machine

lab: $(READY)-lab ## Open lesson 00 in JupyterLab; each lesson installs what it needs (EDITION=zh)
	$(RUN) jupyterlab --LabApp.default_url=/lab/tree/$(FOLDER)/00_first_chat.ipynb $(ARGS)

execute: $(READY)-dev ## Run the lessons into build/executed/ (LESSON= PRESET= MODEL= EDITION=zh)
	$(RUN) tools.execute --lesson "$(LESSON)" --preset "$(PRESET)" --model "$(MODEL)" --edition "$(EDITION)"

test: $(READY)-dev ## Lint, types, import rules and the quick tests
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	"$(BIN)/lint-imports"
	$(RUN) pytest -q -m "not slow and not rehearsal" $(ARGS)

test-slow: $(READY)-dev ## Tests that quantize a whole model, build an environment or drive a browser
	$(RUN) pytest -q -m slow $(ARGS)

rehearse: $(READY)-dev ## Run the lessons as on Colab and AutoDL, on Qwen's layout and on Granite
	$(RUN) pytest -q -m rehearsal $(ARGS)
	command -v llama-server || { programs="$$($(RUN) tools.programs)" && PATH="$$programs:$$PATH" \
		$(RUN) pytest -q -k "llama_server or llama_perplexity or ollama"; }

gpu-check: | $(VENV) ## Prove and time this machine's NVIDIA GPU, and write a report (WHEEL= MODEL=)
	$(RUN) tools.gpu_check --wheel "$(WHEEL)" --model "$(MODEL)" $(ARGS)

validate: $(READY)-dev ## Compare the lessons with their stored outputs, through nbval (LESSON=)
	$(RUN) tools.validate --lesson "$(LESSON)" $(ARGS)

refresh: $(READY)-dev ## Run the lessons and store their outputs in both editions (LESSON=)
	$(RUN) tools.refresh --lesson "$(LESSON)"

store: $(READY)-dev ## Store the outputs of the last `make execute`, without running again (LESSON=)
	$(RUN) tools.refresh --lesson "$(LESSON)" --last-run

translate: $(READY)-dev ## Copy code and outputs to the Chinese edition; list the prose to revise
	$(RUN) tools.translate --lesson "$(LESSON)"

confirm: $(READY)-dev ## Record that the Chinese prose has been revised (LESSON=)
	$(RUN) tools.translate --lesson "$(LESSON)" --confirm

offline: $(READY)-dev ## Download and make all that the lessons need, to run with no network (PRESET= EDITION=zh)
	$(RUN) tools.offline --preset "$(PRESET)" --edition "$(EDITION)"

bundle: ## Build dist/aidemo-course.zip to hand out; needs no environment (SOLUTIONS=no)
	$(PYTHON) -m tools.bundle --solutions "$(SOLUTIONS)"

url: $(READY)-lab ## Write this clone's address and launch badges into the lessons (URL= BRANCH=)
	$(RUN) tools.url "$(URL)" --branch "$(BRANCH)"

bench: $(READY)-dev ## Measure the speed figures of docs/performance.md
	$(RUN) benchmarks $(ARGS)
