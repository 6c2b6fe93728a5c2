"""Prints Markdown tables, a row at a time."""

import statistics


def header(*names):
    print()
    row(*names)
    row(*["---"] * len(names))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def p50(seconds):
    return f"{statistics.median(seconds) * 1e3:,.2f}"


def p99(seconds):
    ordered = sorted(seconds)
    return f"{ordered[round(0.99 * (len(ordered) - 1))] * 1e3:,.2f}"
