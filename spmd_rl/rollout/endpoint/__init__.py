"""Serves `Episode.chat` on loopback, to OpenAI's and Anthropic's clients."""
