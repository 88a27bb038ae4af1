"""The inference engines: their protocol, SGLang's adapter, and a plain one on transformers."""
