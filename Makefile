PYTHON ?= python3
BIN := .venv/bin
PIP_LOG := .venv/pip.log

.PHONY: demo install test test-fast lint bench gpu-report dashboard

demo: .venv/installed
	$(BIN)/batchscope demo $(ARGS)

install: .venv/installed-dev

# The processes share the cores, so a thread that spins while it waits slows the others.
# Reordered, the files with a few long tests would come last, and leave a core idle.
test: .venv/installed-dev
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest $(or $(ARGS),-n 3 --dist loadfile --no-loadscope-reorder)

test-fast: .venv/installed-dev
	$(BIN)/pytest tests/unit $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/installed-dev
	PYTHONPATH=tests $(BIN)/python bench/bench.py $(ARGS)

# Installs nothing, so that it runs offline: in .venv if `make install` has filled it, and otherwise
# in this machine's own Python. WHEELS names a directory of wheels for the packages which that lacks.
REPORT_PYTHON := $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON))
REPORT_PATH := $(CURDIR)/bench:$(CURDIR)/server:$(CURDIR)/client:$(CURDIR)/loadtest
ifdef WHEELS
REPORT_PATH := $(REPORT_PATH):$(CURDIR)/build/wheels
endif

gpu-report:
ifdef WHEELS
	$(REPORT_PYTHON) -m pip install -q --no-index --no-deps --upgrade --target build/wheels "$(WHEELS)"/*.whl
endif
	@PYTHONPATH="$(REPORT_PATH)$${PYTHONPATH:+:$$PYTHONPATH}" exec $(REPORT_PYTHON) -m gpu_report $(ARGS)

dashboard: .venv/installed-dev
	$(BIN)/python configs/grafana/dashboard.py > configs/grafana/dashboards/batchscope.json

$(BIN)/python:
	$(PYTHON) -m venv .venv

# pip's output goes to a log. A terminal is shown its latest line, each in place of the last.
define install
	@rm -f $@
	@echo "Installing into .venv, which takes a few minutes the first time. Log: $(PIP_LOG)"
	@{ $(BIN)/python -m pip install -c constraints.txt -e "$(1)" 2>&1 && touch $@; } \
	  | tee $(PIP_LOG) \
	  | { while read -r line; do [ ! -t 1 ] || printf '\r\033[K%.70s' "$$line"; done; \
	      [ ! -t 1 ] || printf '\r\033[K'; }
	@[ -f $@ ] || { tail -n 20 $(PIP_LOG); echo "pip failed. All its output is in $(PIP_LOG)"; exit 1; } >&2
endef

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(call install,.)

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(call install,.[dev])
	@touch .venv/installed
