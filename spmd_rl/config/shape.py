"""A decoder's sizes, from a transformers text config that may leave any of them out."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Shape:
    hidden: int
    heads: int  # 0 without attention
    kv_heads: int
    head_size: int
    experts: int  # that one token visits; 0 in a dense model
    mlp_width: int  # over all of those

    @classmethod
    def of(cls, config: Any) -> "Shape":
        def given(name: str) -> int:
            return getattr(config, name, None) or 0

        hidden, heads, experts = config.hidden_size, given("num_attention_heads"), given("num_experts_per_tok")
        head_size, width = given("head_dim") or hidden // max(1, heads), given("intermediate_size") or 4 * hidden
        width = experts * (given("moe_intermediate_size") or width) if experts else width
        return cls(hidden, heads, given("num_key_value_heads") or heads, head_size, experts, width)
