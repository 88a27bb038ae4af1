"""Models that show images to Gemma 3 and SmolVLM, through SGLang's hook for external packages. For 0.5.17 and 1.0.1.

SGLang has no model for SmolVLM. Its Gemma 3 has another activation in the tower, and lets an image's tokens see each
other on one attention backend only.
"""

ENVIRONMENT = dict.fromkeys(("SGLANG_EXTERNAL_MODEL_PACKAGE", "SGLANG_EXTERNAL_MM_PROCESSOR_PACKAGE"), __name__)
