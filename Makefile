# Each target installs what it needs. `make help` lists them.
BASE_PYTHON ?= python3
BIN := .venv/bin
GPU_BIN := .venv-gpu/bin
# To use an environment that has SGLang already: make test-gpu PYTHON=python
PYTHON ?= $(GPU_BIN)/python
ARGS ?=
CORE_TESTS := $(patsubst %,tests/test_%.py,algorithms batch checkpoints config engine_contract experts fp8 gradients hybrids image_gradients layouts lora offline train work_done)
unexport PYTHONDONTWRITEBYTECODE
# .venv has the CPU build of torch, which a job accepts beside GPUs only if they are hidden.
demo bench-scale bench-learning bench-curriculum released-fixtures: export CUDA_VISIBLE_DEVICES :=

.PHONY: $(shell sed -n 's/^\([a-z-]*\):.*/\1/p' Makefile)

help:
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1\t\2/p' Makefile | expand -t 20

install: .venv/installed .venv/torchao ## Set up .venv from pinned versions

demo: install ## Teach SmolLM2-135M-Instruct sums on 2 ranks
	$(BIN)/python examples/sums.py build/sums
	$(BIN)/torchrun --standalone --local-addr=127.0.0.1 --nproc_per_node=2 -m spmd_rl train \
		examples/demo.yaml trainer.resume_mode=disable $(ARGS)

lint: install ## ruff, mypy, the import rules and shellcheck
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck scripts/* .ci/run

test: lint ## The linters, and the tests that need only a CPU
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-faults: install ## Jobs in which a CPU rank fails, dies or hangs
	$(BIN)/pytest -n 2 --dist worksteal -m faults $(ARGS)

test-sglang: .venv-sglang/installed ## The engine contract and whole jobs on real SGLang 0.5.17, on the CPU
test-sglang-newest: .venv-sglang-newest/installed ## The same on SGLang 1.0.1
test-families: .venv-sglang/installed ## Each family of models trains on SGLang 0.5.17, on the CPU
test-sglang test-sglang-newest test-families:
	PYTHONPATH=$(CURDIR)/tests/sglang_stand_ins SGLANG_USE_CPU_ENGINE=1 TORCHDYNAMO_DISABLE=1 \
		SGLANG_HOST_IP=127.0.0.1 $(<D)/bin/pytest -n 2 --dist worksteal -m $(if $(filter test-families,$@),families,sglang) $(ARGS)

test-oldest: install ## The core tests on the oldest versions that pyproject.toml admits
test-newest: install ## The same on the newest
test-oldest: RESOLUTION := lowest-direct
test-newest: RESOLUTION := highest
test-oldest test-newest:
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-$@
	$(BIN)/uv pip install --quiet --python .venv-$@ --resolution $(RESOLUTION) -e '.[lora]' -r requirements/core-tests.txt
	$(BIN)/uv pip list --quiet --python .venv-$@ | grep -E '^(torch|transformers) '
	.venv-$@/bin/pytest $(CORE_TESTS) $(ARGS)

test-verl: .venv-verl/installed ## Formulas, keys and rewards against verl's
	.venv-verl/bin/pytest -m verl tests/test_verl.py tests/test_verl_config.py $(ARGS)

test-environments: install .venv-verifiers/installed .venv-openenv/installed ## Training on verifiers and on OpenEnv
	$(BIN)/pytest -m environments $(ARGS)

test-gpu: $(filter $(GPU_BIN)/%,$(PYTHON)) ## Learning, syncs, preemption and kills, on a Hopper GPU
	$(PYTHON) -m pytest -m gpu $(ARGS)

test-slurm: install .venv-sglang/installed ## Two nodes on this machine, with Slurm and without (needs root)
	command -v slurmctld || (apt-get update && apt-get install -y slurmctld slurmd slurm-client iproute2)
	$(BIN)/pytest -m slurm $(ARGS)

test-browser: install ## A report in Chromium (installing that needs root)
	command -v chromium || (apt-get update && apt-get install -y --no-install-recommends chromium fonts-dejavu-core)
	$(BIN)/pytest -m browser $(ARGS)

test-install: install ## Jobs from a built wheel and from a git URL, in new environments
	$(BIN)/pytest -m install $(ARGS)

chaos: install ## 30 random kills, a 300-step run, and learning with a tool and through the endpoint
	$(BIN)/pytest -m chaos $(ARGS)

fuzz: install ## The fuzz tests of the grader and the other parsers, on 50 times as many inputs
	SPMD_RL_FUZZ_SCALE=50 $(BIN)/pytest tests/test_fuzz.py tests/test_grader.py -k 'test_fuzz or test_any_response' $(ARGS)

bench: $(filter $(GPU_BIN)/%,$(PYTHON)) ## Speed and memory on a GPU
	$(PYTHON) -m benchmarks.gpu $(or $(ARGS),short context tail reason partial generate)

bench-agent: $(filter $(GPU_BIN)/%,$(PYTHON)) ## An agent's shared history, and the cost of HTTP, on a GPU
	$(PYTHON) -m benchmarks.agents $(ARGS)

bench-scale: install ## A million rows, planning for 1,024 ranks, slow tools and the sandbox; needs no GPU
	$(BIN)/python -m benchmarks.ranks
	$(BIN)/python -m benchmarks.traffic
	$(BIN)/python -m benchmarks.scale $(ARGS)
	$(BIN)/python -m benchmarks.episodes
	$(BIN)/python -m benchmarks.sandbox

bench-report: install ## Writing and opening the report of 5,000 steps; needs Chromium
	$(BIN)/python -m benchmarks.long_report

bench-learning: install ## Each example algorithm on a small task, 3 seeds; draws docs/algorithms.png
	$(BIN)/python -m benchmarks.learning

bench-curriculum: install ## The samples that the curriculum saves on tasks of mixed difficulty, 3 seeds
	$(BIN)/python -m benchmarks.curriculum

docs: install ## Write docs/config.md from the schema
	$(BIN)/python -m tests.support.config_page > docs/config.md

released-fixtures: install ## Write tests/released/ again from the release that it pins
	$(BIN)/python tests/released/make.py

.venv/torchao: requirements/torchao.txt .venv/installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target $@ -r $<
	touch $@

.venv/installed: requirements/dev.txt
.venv-sglang/installed: requirements/sglang-cpu.txt
.venv-sglang-newest/installed: requirements/sglang-newest-cpu.txt
.venv-verl/installed: requirements/verl.txt
.venv/installed .venv-sglang/installed .venv-sglang-newest/installed .venv-verl/installed: requirements/torch.txt pyproject.toml
	$(BASE_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -r requirements/torch.txt
	$(@D)/bin/pip install --quiet --no-deps -r $(filter-out requirements/torch.txt pyproject.toml,$^)
	flock pyproject.toml $(@D)/bin/pip install --quiet --no-deps -e .
	touch $@

.venv-verifiers/installed .venv-openenv/installed: .venv-%/installed: requirements/%.txt
	$(BASE_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-deps -r $<
	touch $@

$(GPU_BIN)/python: pyproject.toml
	$(BASE_PYTHON) -m venv .venv-gpu
	$(GPU_BIN)/pip install --quiet -e '.[sglang,lora,hybrid,mcp]' pytest pytest-timeout hypothesis matplotlib trl==1.20.0 liger-kernel==0.8.7 || (rm -r .venv-gpu; false)
