"""The embedded engine, for where SGLang cannot run."""
