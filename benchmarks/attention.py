"""The trainer's attention over long segments, forward and backward, through cuDNN and through `varlen_attn`.

python -m benchmarks.attention
"""

import numpy as np
import torch
from triton.testing import do_bench

from spmd_rl.balance.tree import build_tree
from spmd_rl.engine.attention import packed_attention
from spmd_rl.engine.packing import VarlenMetadata
from spmd_rl.engine.ulysses import Whole

TOKENS, HEADS, KV_HEADS, HEAD_SIZE = 32768, 12, 2, 128
CASES = (0, 4096), (0, 16384), (256, 4096), (256, 8192)  # the lengths of a shared prompt, and of each response


def teraflops(varlen: VarlenMetadata) -> float:
    """Counts two products forward and five backward, since these kernels compute the scores again."""
    tokens = sum(varlen.query_lengths)
    states = [
        torch.randn(1, tokens, n, HEAD_SIZE, device="cuda").bfloat16() for n in (HEADS, HEADS, KV_HEADS, KV_HEADS)
    ]
    by_output, *inputs = states[0], *(each.transpose(1, 2).requires_grad_() for each in states[1:])

    def both_ways() -> None:
        output, _ = packed_attention(None, *inputs, varlen_metadata=varlen, token_split=Whole())
        torch.autograd.grad(output, inputs, by_output)

    pairs = sum(q * (k - q / 2) for q, k in zip(varlen.query_lengths, varlen.key_lengths, strict=True))
    return 14 * HEADS * HEAD_SIZE * pairs / do_bench(both_ways, return_mode="median") / 1e9


def main() -> None:
    for prompt, length in CASES:
        sequences = [np.repeat([0, 1 + number], [prompt, length]) for number in range(TOKENS // length)]
        varlen = VarlenMetadata(build_tree(sequences), torch.device("cuda", 0))
        if not varlen.ancestors:
            raise SystemExit("this needs a Hopper GPU and nvidia-cudnn-frontend")
        cudnn = teraflops(varlen)
        varlen.ancestors = None
        print(f"prompt {prompt}, length {length}: cuDNN {cudnn:.0f} TFLOP/s, varlen_attn {teraflops(varlen):.0f}")


if __name__ == "__main__":
    main()
