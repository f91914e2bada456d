PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs generate translate conformance graphs models cross fuzz installation truth
.PHONY: bytecode bench bench-int8 bench-wasm bench-tools

demo: $(VENV)/.installed
	$(BIN)/opcarve build demo -o out/demo
	$(BIN)/opcarve run out/demo

test: bytecode
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed-dev
	PYTHONPATH=tests $(BIN)/python -m native.operator_page > docs/operators.md

generate: $(VENV)/.installed-dev
	$(BIN)/opcarve build examples/generate/decoder.py:smollm2 --name decoder -o out/decoder \
	    --dynamic tokens:0=1..64 --dynamic positions:0=1..64 --dynamic visible:0=1..1024
	$(CC) -O2 -Iout/decoder examples/generate/generate.c out/decoder/libdecoder.a -lm -pthread -o out/decoder/generate
	$(BIN)/python examples/generate/ask.py "Why is the sky blue?" --compare

translate: $(VENV)/.installed-dev
	$(BIN)/opcarve build examples/translate/t5.py:t5_small -o out/t5 --dynamic encode.tokens:0=1..128
	$(BIN)/python examples/translate/translate.py --compare \
	    "The old bridge was closed all winter, so we took the ferry across the river."

# Sweeps that take too long for `make test`.

conformance: $(VENV)/.installed-dev
	PYTHONPATH=tests $(BIN)/python -m native.conformance $(ARGS)

graphs: $(VENV)/.installed-dev
	GRAPH_BATCHES=100 $(BIN)/pytest -q -n 2 tests/native/test_properties.py

models: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/architectures.py $(MODELS)

cross: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/cross.py

fuzz: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/fuzz_c_readers.py

installation: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/installation.py

truth: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/check_truth.py
	$(BIN)/python benchmarks/check_models.py
	$(BIN)/python benchmarks/selection_coverage.py

# Benchmarks. Run them on an idle machine.

bench: bytecode
	$(BIN)/python benchmarks/latency.py $(MODELS) $(ARGS)

bench-int8: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/latency.py minilm --precision int8 --against onnxruntime
	$(BIN)/python benchmarks/int8.py

bench-wasm: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/wasm.py

bench-tools: bytecode
	for each in scaling run_overhead check_speed census_time help_time; do $(BIN)/python benchmarks/$$each.py || exit; done

# An editable install has no bytecode, and where Python may not write it, every new process would compile the source.
bytecode: $(VENV)/.installed-dev
	$(BIN)/python -m compileall -q src

# torch goes in first and pinned, so that no other package chooses its version.
$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
