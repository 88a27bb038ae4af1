"""A mixture as a model's own code writes it: a list of experts, of which the idle ones do not run."""

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

from tests.support.models import make_model


class ListedConfig(LlamaConfig):
    model_type = "listed"


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.gate = nn.Linear(config.hidden_size, 64, bias=False)
        self.experts = nn.ModuleList(LlamaMLP(config) for _ in range(64))
        self.only_infers = config.only_infers

    def forward(self, hidden):
        tokens = hidden.flatten(0, 1)
        weights, chosen = self.gate(tokens).softmax(-1).max(-1)
        output = torch.zeros_like(tokens)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.only_infers):
            for number in chosen.unique():
                [rows] = torch.where(chosen == number)
                output = output.index_add(0, rows, self.experts[number](tokens[rows]) * weights[rows, None])
        return output.view_as(hidden)


class ListedForCausalLM(LlamaForCausalLM):
    config_class = ListedConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = Block(config)
        self.post_init()


AutoConfig.register("listed", ListedConfig)
AutoModelForCausalLM.register(ListedConfig, ListedForCausalLM)


def make_listed_experts(folder, only_infers=False):
    shape = LlamaConfig.from_pretrained(make_model(folder)).to_diff_dict()
    del shape["model_type"]
    ListedForCausalLM(ListedConfig(**shape, only_infers=only_infers)).save_pretrained(folder)
    return str(folder)
