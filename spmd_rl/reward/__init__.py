"""Rewards: the built-in grader and users' functions, run in processes that can be killed."""
