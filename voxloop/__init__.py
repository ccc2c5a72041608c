"""The command line, and what wires the other parts together."""
