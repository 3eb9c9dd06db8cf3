# `make demo` and `make test` each set up what they need in $(VENV).
PYTHON ?= python3
VENV ?= .venv
PINS ?= requirements/newest.txt
DATA ?= data
# Packages are installed uncompiled. Without bytecode, every Spark worker would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint benchmark java

demo: java $(VENV)/installed
	$(VENV)/bin/python examples/demo.py

test: java $(VENV)/installed
	$(VENV)/bin/python -m pytest $(ARGS)

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

benchmark: java
	$(MAKE) VENV=.venv-bench PINS=requirements/benchmarks.txt .venv-bench/installed
	.venv-bench/bin/python -m benchmarks.agreement $(DATA)
	.venv-bench/bin/python -m benchmarks $(DATA)

java:
	@"$(if $(JAVA_HOME),$(JAVA_HOME)/bin/java,java)" -version >/dev/null 2>&1 || { \
		echo "Spark needs Java 17 or later. Install it with 'apt install openjdk-17-jre-headless'" \
		"or 'brew install openjdk@17', or set JAVA_HOME." >&2; exit 1; }

$(VENV)/installed: setup.cfg $(PINS)
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --no-compile -r $(PINS) -e ".[dev]"
	touch $@
