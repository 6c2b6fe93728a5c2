"""The program behind `serve`. It only wires, supervises and reports."""
