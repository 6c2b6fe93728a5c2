"""Reading sysfs, where any entry may be absent, vanish, or refuse to be read."""

import os
import re
from pathlib import Path


def attribute(path: Path) -> str:
    """Empty if it cannot be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def entries(directory: Path) -> list[Path]:
    """In natural order: `mlx5_2` before `mlx5_10`."""
    try:
        found = list(directory.iterdir())
    except OSError:
        return []
    return sorted(found, key=lambda p: [part.zfill(16) for part in re.split(r"(\d+)", p.name)])


def target(link: Path) -> Path | None:
    try:
        return Path(os.path.realpath(link, strict=True))
    except OSError:
        return None
