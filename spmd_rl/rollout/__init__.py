"""Sampling: the engines, the episode that drives them, and the pool that keeps them busy."""
