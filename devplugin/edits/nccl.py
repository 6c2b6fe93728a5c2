"""Reads a pod's own `NCCL_IB_HCA`, which overrides ours, as NCCL would."""

from collections.abc import Iterable


def selected(value: str, names: Iterable[str]) -> list[str]:
    """Those of `names` that NCCL would use: `^` inverts, `=` matches exactly, else by prefix."""
    inverted = value.startswith("^")
    value = value.removeprefix("^")
    exact = value.startswith("=")
    entries = [entry.partition(":")[0] for entry in value.removeprefix("=").split(",") if entry]

    def listed(name: str) -> bool:
        return not entries or any(name == e if exact else name.startswith(e) for e in entries)

    return [name for name in names if listed(name) != inverted]
