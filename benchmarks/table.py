"""Prints Markdown tables, a row at a time."""

import os
import platform
import statistics


def header(*names):
    print()
    row(*names)
    row(*["---"] * len(names))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def conditions():
    """A busy machine slows each wake-up, so say how busy it was."""
    load, python = os.getloadavg()[0], platform.python_version()
    print(f"\n{os.cpu_count()} CPUs, load average {load:.1f}, Python {python}", flush=True)


def p50(seconds):
    return f"{statistics.median(seconds) * 1e3:,.2f}"


def p99(seconds):
    ordered = sorted(seconds)
    return f"{ordered[round(0.99 * (len(ordered) - 1))] * 1e3:,.2f}"
