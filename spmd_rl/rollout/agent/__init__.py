"""Episodes of several turns: tools, interactions, and users' own episode functions."""
