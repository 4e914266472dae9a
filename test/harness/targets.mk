# The goals that run on throwaway servers. They install the packages they need, so they work before
# pg_config exists. docs/development.md describes them and their variables.

HARNESS_GOALS = test test-all soak sanitize coverage demo demo-router psql bench lint format
.PHONY: $(HARNESS_GOALS)

harness_dir := $(dir $(lastword $(MAKEFILE_LIST)))
harness_default_goal := $(.DEFAULT_GOAL)

# Debian's Python packages belong to this interpreter, which may not be the first on PATH.
HARNESS_PYTHON ?= /usr/bin/python3
harness_packages = $(harness_dir)packages.sh
harness_run = PYTHONPATH='$(abspath $(harness_dir)..)' $(HARNESS_PYTHON) -u -m
harness_only = $(if $(ONLY),--only='$(ONLY)')

test: harness_tier = $(if $(ONLY),both,quick)
test-all: harness_tier = $(if $(ONLY),both,slow)
soak: harness_tier = soak
test test-all soak:
	@$(harness_packages) test
	@$(harness_run) harness.suites $(harness_tier) $(harness_only) \
		$(if $(filter-out 0,$(ACCEPT)),--accept)

sanitize coverage:
	@$(harness_packages) test
	@$(harness_run) harness.instrumented $@ $(harness_only)

demo:
	@$(harness_packages) server
	@$(harness_run) harness.demo sql/orders.sql

demo-router:
	@$(harness_packages) server
	@$(harness_run) harness.demo_router

psql:
	@$(harness_packages) server
	@$(harness_run) harness.demo

bench:
	@$(harness_packages) bench
	@$(harness_run) bench $(harness_only) $(if $(SECONDS),--seconds=$(SECONDS)) \
		$(if $(REPEATS),--repeats=$(REPEATS)) $(if $(SCALE),--scale=$(SCALE))

lint:
	@$(harness_packages) lint
	@$(harness_run) harness.lint $(harness_only)

format:
	@$(harness_packages) lint
	@$(harness_run) harness.lint --format $(harness_only)

# Including this file must not change what a bare `make` does.
.DEFAULT_GOAL := $(harness_default_goal)
