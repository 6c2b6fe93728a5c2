"""Container edits, as CDI calls them: a plain value that each front end encodes in its own way."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct, field


class DeviceNode(Struct, frozen=True, kw_only=True):
    """A device file that the container may open."""

    container_path: str
    host_path: str
    permissions: str = "rw"


class Mount(Struct, frozen=True, kw_only=True):
    """A host path that is mounted into the container."""

    container_path: str
    host_path: str


class ContainerEdits(Struct, frozen=True, kw_only=True):
    """What the runtime adds to a container. `|` joins two."""

    env: Mapping[str, str] = field(default_factory=dict)
    device_nodes: tuple[DeviceNode, ...] = ()
    mounts: tuple[Mount, ...] = ()
    annotations: Mapping[str, str] = field(default_factory=dict)
    cdi_devices: tuple[str, ...] = ()

    def __or__(self, other: ContainerEdits) -> ContainerEdits:
        return ContainerEdits(
            env={**self.env, **other.env},
            device_nodes=tuple(dict.fromkeys(self.device_nodes + other.device_nodes)),
            mounts=tuple(dict.fromkeys(self.mounts + other.mounts)),
            annotations={**self.annotations, **other.annotations},
            cdi_devices=tuple(dict.fromkeys(self.cdi_devices + other.cdi_devices)),
        )


def cdi_edits(names: Sequence[str], via: Collection[str], prefix: str, what: str) -> ContainerEdits:
    """Names CDI devices in the CRI's own field, or in an annotation.

    `what` keeps the annotations of one container's answers apart.
    """
    key = f"{prefix}devplugin_{zlib.crc32(what.encode()):08x}"
    return ContainerEdits(
        annotations={key: ",".join(names)} if "cdi-annotations" in via else {},
        cdi_devices=tuple(names) if "cdi-cri" in via else (),
    )
