# For a GPU host whose SGLang has neither FlashAttention 3 nor FlashInfer's prebuilt kernels.
rollout:
  engine_kwargs:
    attention_backend: triton
    sampling_backend: pytorch
    grammar_backend: none
    disable_prefill_cuda_graph: true
