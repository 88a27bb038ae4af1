"""Settings with which SGLang runs in tests."""

import os

import pytest

from tests.support.jobs import ROOT

PLATFORMS = [
    pytest.param(False, id="cpu", marks=pytest.mark.sglang),
    pytest.param(True, id="gpu", marks=pytest.mark.gpu),
]
SGLANG_ON_CPU = [
    "rollout.name=sglang",
    "rollout.engine_kwargs={attention_backend: torch_native, max_total_tokens: 4096, "
    "disable_overlap_schedule: true, grammar_backend: none}",
]
# SPMD_RL_TEST_CONFIG names a YAML file for a host on which SGLang's defaults do not run.
SGLANG_ON_GPU = ["rollout.name=sglang", *filter(None, [os.environ.get("SPMD_RL_TEST_CONFIG")])]
# On a CPU, SGLang cannot import its Qwen3.5, or the processor of any Qwen-VL, without these.
HYBRID_KERNELS = {"PYTHONPATH": f"{ROOT}/tests/sglang_hybrid_kernels:{ROOT}", "SGLANG_MAMBA_CONV_DTYPE": "float32"}
DRAFT_KERNELS = {"PYTHONPATH": f"{ROOT}/tests/sglang_draft_kernels:{ROOT}"}
FP8_KERNELS = {"PYTHONPATH": f"{ROOT}/tests/sglang_fp8_kernels:{ROOT}"}
TWO_SHARDS = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}  # on a CPU, SGLang wants a core named for each
