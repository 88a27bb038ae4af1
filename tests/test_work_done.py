"""What an update computes, compiles and keeps, counted without a GPU."""

import re

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from spmd_rl.engine import attention
from spmd_rl.engine.compiling import reporting_compilation
from spmd_rl.engine.flops import training_flops
from spmd_rl.engine.packing import pack
from spmd_rl.engine.ulysses import Whole
from tests.support.gradients import Rig
from tests.support.models import make_model, plain_model


def branches(count, prompt, response, device="cpu"):
    sequences = [np.array([1] * prompt + [2 + number] * response) for number in range(count)]
    return pack(sequences, [ids > 1 for ids in sequences], torch.device(device))


@pytest.mark.parametrize("name", ["qwen2", "qwen2-window"])
def test_flops_are_torchs_count_without_the_scores_that_are_masked(ranks, tmp_path, name):
    folder, length = make_model(tmp_path, name), 60
    model = plain_model(folder)
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        output = model(torch.ones(1, length, dtype=torch.long), output_attentions=True)
        output.logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    scores = counts.pop(torch.ops.aten.bmm) * float((torch.stack(output.attentions) > 0).float().mean())
    found = training_flops(Rig(ranks, folder).policy, [branches(1, 1, length)])
    vectors = 6 * length * sum(parameter.numel() for parameter in model.parameters() if parameter.ndim == 1)
    assert found - vectors == pytest.approx(sum(counts.values()) + scores, rel=0.005)


def test_compiled_attention_keeps_no_copy_of_a_prompts_keys_for_each_branch(monkeypatch):
    monkeypatch.setattr(attention, "_fits_flash", lambda query, value: True)  # its shapes need no GPU
    row, kept = branches(16, 500, 5, "meta"), []
    inputs = torch.empty(3, 1, 2, len(row.token_ids), 8, device="meta", requires_grad=True)
    compiled = torch.compile(attention.packed_attention, backend="aot_eager_decomp_partition", dynamic=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        compiled(None, *inputs, varlen_metadata=row.varlen, token_split=Whole())[0].sum().backward()
    assert len(row.varlen.key_index) > 10 * len(row.token_ids)
    assert inputs.numel() <= sum(tensor.numel() for tensor in kept if tensor.is_floating_point()) < 2 * inputs.numel()


def test_only_a_step_that_compiles_says_so(capfd):
    step = reporting_compilation()(torch.compile(lambda values: values.sin(), backend="aot_eager"))
    said = []
    for values in (torch.ones(2), torch.ones(2), torch.ones(2, 2)):
        step(values)
        said.append(re.findall(r"compiling (the trainer's|took \d+ s)", capfd.readouterr().err))
    assert [len(lines) for lines in said] == [2, 0, 2]
