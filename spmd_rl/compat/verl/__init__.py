"""verl's keys, Hydra's flags, and verl's rewards and tool classes."""
