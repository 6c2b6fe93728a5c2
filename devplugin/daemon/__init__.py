"""The program behind `serve`: it wires the parts together, reloads, and reports."""
