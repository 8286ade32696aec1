PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
export UV_NATIVE_TLS ?= 1

.PHONY: help demo test lint e2e e2e-downloads matrix accuracy advice setups replay gpu-check bench bench-proxy pressure soak fuzz stack generate

help:  ## List the targets
	@sed -n 's/^\([a-z0-9-]*\):.*## \(.*\)/make \1|\2/p' Makefile | awk -F'|' '{printf "%-16s %s\n", $$1, $$2}'

demo: $(VENV)/has-core  ## A real model under four loads, then a fix and its gain
	@$(BIN)/meshtrace demo --check $(ARGS) >/dev/null 2>&1; test $$? != 3 || { \
		echo "With no running engine to use, the demo installs llama.cpp (about 200 MB) and downloads a 270 MB model."; \
		echo "To avoid that, press Ctrl-C and start an engine, or pass ARGS='--engine URL'."; \
		$(MAKE) --no-print-directory $(VENV)/has-demo; }
	@$(BIN)/meshtrace demo $(ARGS)

test: $(VENV)/has-test  ## The unit tests
	@command -v cc >/dev/null || $(INSTALL) ziglang
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --quiet --numprocesses 3 --dist worksteal $(ARGS)

lint: $(VENV)/has-lint  ## ruff, mypy and the import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

e2e: $(VENV)/has-e2e  ## Real engines, frameworks and servers; needs root, micromamba and iproute2
	$(BIN)/pytest --quiet tests/e2e $(ARGS)

e2e-downloads: $(VENV)/has-e2e  ## The engines and the model of the e2e tests, ahead of their first use
	PYTHONPATH=. $(BIN)/python .ci/download.py

matrix: $(VENV)/has-test  ## The unit tests on the oldest and the newest Python and dependencies
	PATH="$(abspath $(BIN)):$$PATH" bash .ci/matrix

accuracy: $(VENV)/has-e2e  ## Planted bottlenecks on real engines
	$(BIN)/python -m benchmarks.accuracy $(ARGS)

advice: $(VENV)/has-e2e  ## Wrong settings on real engines, and what the first action brings back
	$(BIN)/python -m benchmarks.advice $(ARGS)

setups: $(VENV)/has-e2e  ## Verdicts in common deployments, on real engines
	$(BIN)/python -m benchmarks.setups $(ARGS)

replay: $(VENV)/has-e2e  ## bench --replay and tune, against real clients on real engines
	$(BIN)/python -m benchmarks.replay $(ARGS)

gpu-check: $(VENV)/has-transformers  ## Checks the readings on a real NVIDIA GPU
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

bench: $(VENV)/has-e2e  ## Overhead, beside five other tracers
	$(BIN)/python -m benchmarks.overhead $(ARGS)

pressure: $(VENV)/has-test  ## A busy app and a long agent loop, traced and untraced
	$(BIN)/python -m benchmarks.pressure $(ARGS)

bench-proxy: $(VENV)/has-test  ## The proxy beside nginx and LiteLLM, and top
	$(BIN)/python -m benchmarks.proxy $(ARGS)

soak: $(VENV)/has-test  ## A million requests
	$(BIN)/python -m benchmarks.soak $(ARGS)

fuzz: $(VENV)/has-fuzz  ## The stream, GGUF and proxy's parsers, for three minutes each
	$(BIN)/python -m benchmarks.fuzz frames -max_total_time=180
	$(BIN)/python -m benchmarks.fuzz gguf -max_total_time=180
	$(BIN)/python -m benchmarks.fuzz proxy -max_total_time=180

stack: $(VENV)/has-core  ## Collector, Prometheus, Alertmanager, Jaeger and Grafana
	@$(BIN)/python -m collector.stack $(ARGS)

generate: $(VENV)/has-dashboards  ## Dashboards, alert rules and the runbook
	$(BIN)/python -m dashboards.generate $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-core: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing meshtrace in $(VENV)"
	@$(INSTALL) --editable .
	@touch $@

$(VENV)/has-%: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing meshtrace[$*] in $(VENV)"
	@$(INSTALL) --editable '.[$*]'
	@touch $@
