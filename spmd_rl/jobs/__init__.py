"""The commands. Each wires stages together, and holds no algorithm of its own."""
