"""Plain torch for the GPU kernels of SGLang's FP8 layers. Weights are cast as on a GPU, and activations not at all."""

from pathlib import Path

exec((Path(__file__).parents[1] / "sglang_stand_ins/sitecustomize.py").read_text())

EDITS["sglang.srt.layers.quantization.fp8"] = (  # noqa: F821
    "class Fp8LinearMethod(",
    """Fp8Config.get_supported_act_dtypes = lambda *_: [torch.float32]

def cutlass_fp8_supported():
    return True

def per_token_group_quant_fp8(weight, size):
    scales = weight.abs().amax(1, keepdim=True) / 448
    return (weight / scales).to(torch.float8_e4m3fn), scales

def apply_fp8_linear(input, weight, weight_scale, bias, **others):
    return input @ weight.float() * weight_scale + (0 if bias is None else bias)

class Fp8LinearMethod(""",
)
