"""The typed config: its schema, how it is read, and what is checked before any work starts."""
