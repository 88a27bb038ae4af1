"""The process that a rank runs in: its environment, status, signals, event loop and supervisor."""
