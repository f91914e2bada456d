PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder
# A script may import ONNX Runtime before opcarve, which would have turned its telemetry off.
SCRIPT := ORT_DISABLE_TELEMETRY=1 PYTHONPATH=tests:benchmarks PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python

.PHONY: demo test torches lint docs generate keywords search translate programs zig-libraries bytecode
.PHONY: sweeps conformance graphs models zoo cross fuzz installation truth verdicts check-cases green reds gpu prove selections
.PHONY: bench bench-int8 bench-int8-convolutions bench-language bench-batching bench-decoding bench-recurrent
.PHONY: bench-wasm bench-tools bench-large-builds

# Compiling every module of every package takes pip longer than installing them. For these targets Python compiles
# the modules that are used instead, as they are first imported.
demo test lint: PIP_FLAGS = --no-compile
unexport PYTHONDONTWRITEBYTECODE

demo: $(VENV)/.installed
	$(BIN)/opcarve build demo -o out/demo
	$(BIN)/opcarve run out/demo

test: $(VENV)/.installed-dev programs zig-libraries
	$(PYTEST) $(ARGS)

# The tests again, with each other supported torch ahead of the installed one. PyPI's builds take 5 GB each.
TORCHES ?= 2.12.1 2.14.1 2.15.0 2.16.0
torches: $(VENV)/.installed-dev programs zig-libraries $(TORCHES:%=$(VENV)/torch-%)
torches: $(if $(filter 2.12.1,$(TORCHES)),$(VENV)/torch-2.12.1/sitecustomize.py)
	for release in $(TORCHES); do PYTHONPATH=$(abspath $(VENV))/torch-$$release $(PYTEST) $(ARGS) || exit; done

# The folders under tests/released are kept as their releases wrote them.
C_FILES = $(shell find src tests examples benchmarks -path tests/released -prune -o -name '*.[ch]' -print)
lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed-dev
	$(SCRIPT) -m native.lowering.operator_page > docs/operators.md
	$(SCRIPT) -m docs.json_page > docs/json.md

generate: $(VENV)/.installed-dev
	$(BIN)/opcarve build hf:HuggingFaceTB/SmolLM2-135M-Instruct --task generate -o out/chat
	$(CC) -O2 -Iout/chat examples/generate/generate.c out/chat/libmodel.a -lm -pthread -o out/chat/generate
	$(BIN)/python examples/generate/ask.py "Why is the sky blue?" --compare

keywords: $(VENV)/.installed-zig programs
	$(SCRIPT) examples/keywords/spot.py

search: $(VENV)/.installed-dev programs
	$(SCRIPT) examples/search/make_page.py
	$(BIN)/python -m http.server --bind 127.0.0.1 --directory out/search/site

translate: $(VENV)/.installed-dev
	$(BIN)/opcarve build examples/translate/t5.py:t5_small -o out/t5 --dynamic encode.tokens:0=1..128
	$(BIN)/python examples/translate/translate.py --compare \
	    "The old bridge was closed all winter, so we took the ferry across the river."

# Sweeps that take too long for `make test`.

sweeps: $(VENV)/.installed-dev programs $(VENV)/clients/.installed
	$(PYTEST) -m sweep $(ARGS)

# The server with other people's clients, under a fuzzer, and in a soak.
.PHONY: serving bench-serving
serving: $(VENV)/.installed-dev $(VENV)/clients/.installed
	$(BIN)/pytest -q -s -m sweep tests/serving $(ARGS)

conformance: $(VENV)/.installed-dev
	$(SCRIPT) -m native.lowering.conformance $(ARGS)

graphs: $(VENV)/.installed-dev
	GRAPH_BATCHES=100 $(BIN)/pytest -q -n 2 tests/native/lowering/test_properties.py

models: $(VENV)/.installed-dev
	$(SCRIPT) tests/sweeps/architectures.py $(MODELS)

zoo: $(VENV)/.installed-dev $(VENV)/timm
	$(SCRIPT) -m sweeps.zoo $(ARGS)

# It needs unshare and ip, and the right to make namespaces.
.PHONY: ray bench-corpus
ray: $(VENV)/.installed-dev
	$(BIN)/pytest -q -m sweep tests/api/corpus/test_ray.py

.PHONY: task-models bench-tasks
task-models: $(VENV)/.installed-dev
	$(SCRIPT) tests/sweeps/task_models.py $(MODELS)

cross: $(VENV)/.installed-dev programs
	$(SCRIPT) tests/sweeps/cross.py $(MODELS)

fuzz: $(VENV)/.installed-dev
	$(SCRIPT) tests/sweeps/fuzz_c_readers.py $(ARGS)

installation: $(VENV)/.installed-dev
	$(BIN)/python tests/sweeps/installation.py $(ARGS)

truth: $(VENV)/.installed-dev
	$(SCRIPT) tests/sweeps/check_truth.py $(ARGS)

verdicts: $(VENV)/.installed-dev
	$(SCRIPT) tests/sweeps/check_models.py $(MODELS)

check-cases: $(VENV)/.installed-dev
	$(SCRIPT) tests/sweeps/check_cases.py $(MODELS)

green: $(VENV)/.installed-dev
	$(SCRIPT) -m sweeps.support_cells green --count 100 $(ARGS)

reds: $(VENV)/.installed-dev
	$(SCRIPT) -m sweeps.support_cells red $(ARGS)

# It needs a GPU, and a torch that was built for it.
gpu: $(VENV)/.installed-dev
	$(BIN)/pytest -q -m sweep tests/capture/sources/test_gpu.py
	$(SCRIPT) -m sweeps.cuda_verdicts

prove: $(VENV)/.installed-dev programs
	EXECUTORCH_CHECKOUT=$(abspath $(CHECKOUT)) $(SCRIPT) -m pytest -q -s -m sweep tests/api/test_select_builds.py

selections: $(VENV)/.installed-dev
	$(SCRIPT) tests/sweeps/selection_coverage.py $(ARGS)

# Benchmarks. Run them on an idle machine.

bench: bytecode $(VENV)/timm
	$(BIN)/python benchmarks/latency.py $(MODELS) $(ARGS)

bench-int8: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/latency.py minilm --precision int8 --against onnxruntime
	$(SCRIPT) benchmarks/int8.py

bench-tasks: bytecode
	$(SCRIPT) benchmarks/task_speed.py $(ARGS)

bench-corpus: bytecode
	$(SCRIPT) benchmarks/corpus.py $(ARGS)

bench-language: $(VENV)/.installed-dev programs
	$(SCRIPT) benchmarks/language_models.py $(ARGS)

# It keeps a seeded model of 16 GB in the user's cache.
bench-large-builds: bytecode
	$(SCRIPT) benchmarks/large_builds.py $(ARGS)

bench-batching: $(VENV)/.installed-dev programs
	$(SCRIPT) benchmarks/batching.py $(ARGS)

bench-serving: $(VENV)/.installed-dev programs
	$(SCRIPT) benchmarks/serving.py $(ARGS)

bench-decoding: $(VENV)/.installed-dev
	$(SCRIPT) benchmarks/decode_step.py $(ARGS)

bench-recurrent: $(VENV)/.installed-dev
	$(SCRIPT) benchmarks/recurrent.py $(ARGS)

bench-int8-convolutions: $(VENV)/.installed-dev $(VENV)/timm
	$(SCRIPT) benchmarks/int8_convolutions.py $(MODELS) $(ARGS)

bench-wasm: $(VENV)/.installed-dev programs
	$(SCRIPT) benchmarks/wasm.py
	$(SCRIPT) benchmarks/search_page.py

bench-tools: bytecode
	for script in scaling run_overhead check_speed census_time help_time; do $(SCRIPT) benchmarks/$$script.py || exit; done

# An editable install has no bytecode, and compiling it would count towards a cold start.
bytecode: $(VENV)/.installed-dev
	$(BIN)/python -m compileall -q src

# cmake, curl, g++, rustc, qemu, node, npm and chromium, where this machine lacks them.
programs: $(VENV)/.created
	$(BIN)/python tests/programs.py

# zig builds a target's C library when it first links for it. With --jobs, that uses any core that is idle.
ZIG_TARGETS := wasm32-wasi aarch64-linux-musl thumb-linux-musleabihf aarch64-linux-gnu.2.28 x86_64-linux-gnu.2.28 \
    aarch64-macos.11.0
zig-libraries: $(ZIG_TARGETS:%=zig-library-%)
zig-library-thumb-linux-musleabihf: ZIG_FLAGS = -mcpu=cortex_m4+vfp4d16sp -static
# zig's cache keys depend on whether it lies under the current folder, and under a build's folder it does not.
zig-library-%: $(VENV)/.installed-zig
	mkdir -p $(VENV)/zig/$*
	cd $(VENV)/zig/$* && echo 'int main(void) { return 0; }' > empty.c && \
	    $(abspath $(BIN))/python -m ziglang cc -target $* $(ZIG_FLAGS) -O2 -s empty.c -o empty

$(VENV)/.created:
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	touch $@

# torch goes in first and pinned, so that no other package chooses its version.
$(VENV)/.installed: pyproject.toml | $(VENV)/.created
	$(BIN)/pip install --quiet $(PIP_FLAGS) torch==2.13.0
	$(BIN)/pip install --quiet $(PIP_FLAGS) --editable .
	touch $@

$(VENV)/torch-%: | $(VENV)/.created
	$(BIN)/pip install --quiet --no-compile --no-warn-conflicts --target $@ torch==$*

# ExecuTorch has no build for 2.12, so a user of 2.12 does not have it.
$(VENV)/torch-2.12.1/sitecustomize.py: | $(VENV)/torch-2.12.1
	echo 'import sys; sys.modules["executorch"] = None' > $@

$(VENV)/timm: | $(VENV)/.created
	$(BIN)/pip install --quiet --no-deps --target $@ timm torchvision==0.28.0

# These have an environment of their own, since they hold many packages to versions of their choice.
$(VENV)/clients/.installed: | $(VENV)/.created programs
	$(BIN)/python -m venv --without-pip $(@D)
	$(BIN)/pip --python $(@D)/bin/python install --quiet --no-compile schemathesis langchain-openai \
	    llama-index-llms-openai-like llama-index-embeddings-openai-like
	PATH="$(abspath $(BIN)):$$PATH" npm install --silent --no-audit --no-fund --prefix $(@D) openai zod
	touch $@

$(VENV)/.installed-zig: $(VENV)/.installed
	$(BIN)/pip install --quiet $(PIP_FLAGS) ziglang
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed-zig
	$(BIN)/pip install --quiet $(PIP_FLAGS) --editable '.[dev]'
	touch $@
