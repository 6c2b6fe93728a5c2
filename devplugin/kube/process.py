"""Whether a kubelet runs here, wherever its folder is."""

import contextlib
from pathlib import Path

_NAMES = {b"kubelet", b"kubelite", b"k3s-server", b"k3s-agent"}  # MicroK8s and K3s embed theirs


def kubelet_runs(proc: Path) -> bool:
    """A wrong --kubelet-dir would otherwise pass for a host on which no pod holds anything."""
    for process in proc.glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "comm").read_bytes().strip() in _NAMES:
                return True
    return False
