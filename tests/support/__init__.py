"""Tiny models, and ways to start real ranks."""
