"""What the container runtime's process may do, as far as `/proc` shows."""

import re
import socket
import struct
from pathlib import Path

from devplugin.frontends.nri.adjustment import UNLIMITED
from devplugin.hardware.sysfs import attribute

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_CAP_SYS_RESOURCE = 1 << 24
_ALL_USERS = ["0", "0", "4294967295"]


def peer_process(connected: socket.socket) -> Path:
    """The `/proc` folder of the socket's other end. From another PID namespace it is `/proc/0`."""
    credentials = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return Path(f"/proc/{_CREDENTIALS.unpack(credentials)[0]}")


def highest_memlock(process: Path) -> int | None:
    """The most locked memory that this process can allow its children. None if it is out of sight.

    To go above its own hard limit it needs CAP_SYS_RESOURCE, outside any user namespace.
    """
    hard = re.search(r"Max locked memory\s+\S+\s+(\d+|unlimited)", attribute(process / "limits"))
    bounding = re.search(r"CapBnd:\s+([0-9a-f]+)", attribute(process / "status"))
    if not (hard and bounding):
        return None
    is_confined = attribute(process / "uid_map").split() not in ([], _ALL_USERS)
    may_raise = int(bounding[1], 16) & _CAP_SYS_RESOURCE and not is_confined
    return UNLIMITED if may_raise or hard[1] == "unlimited" else int(hard[1])
