PYTHON ?= python3
BIN := .venv/bin
# uv takes seconds. pip searches for many minutes among the versions of the test dependencies.
INSTALL := $(BIN)/python -m uv --quiet --system-certs pip install --python $(BIN)/python --compile-bytecode

.PHONY: sample test test-slow test-flink test-spark test-slurm docs bench

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(INSTALL) --editable ".[curate,html]"
	touch $@

# tokenizers 0.23 gets a folder of its own, which the tests put first on the path.
.venv/dev-installed: .venv/installed
	$(INSTALL) --editable ".[dev]"
	$(INSTALL) --no-deps --target .venv/tokenizers-0.23 "tokenizers==0.23.*"
	touch $@

sample: .venv/installed
	$(BIN)/python pipelines/sample_corpus.py out/stdlib
	$(BIN)/python pipelines/sample_formats.py out/stdlib out/formats
	$(BIN)/beam-tok run configs/sample.yaml --overwrite
	$(BIN)/beam-tok inspect out/sample --row 0

test: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m tests.support
	$(BIN)/python -m beam_tok.warm
	$(BIN)/pytest -q -n auto --maxprocesses 4 --ignore tests/slow
	PYTHONPATH=.venv/tokenizers-0.23 $(BIN)/pytest -q -n auto --maxprocesses 2 tests/tokens/test_engines.py tests/tokens/test_fast.py

test-slow: .venv/dev-installed
	$(BIN)/pytest -q -n 2 --dist loadfile tests/slow --ignore-glob '*/test_flink*' --ignore tests/slow/test_spark.py --ignore tests/slow/test_slurm.py

test-flink: .venv/dev-installed
	$(BIN)/pytest -q tests/slow/test_flink*.py

# Beam's Java servers listen on every interface, so the tests get a network of their own that has only loopback.
test-spark: .venv/dev-installed
	$(BIN)/python -m tests.services.spark
	unshare --map-root-user --net sh -c 'ip link set lo up && $(BIN)/pytest -q tests/slow/test_spark.py'

test-slurm: .venv/dev-installed
	$(BIN)/python -m tests.support
	$(BIN)/pytest -q -n 2 --dist worksteal tests/slow/test_slurm.py

docs: .venv/dev-installed
	$(BIN)/mkdocs build --strict

bench: .venv/dev-installed
	$(BIN)/python -m benchmarks
