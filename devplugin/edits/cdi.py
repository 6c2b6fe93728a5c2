"""Tells the runtime of CDI devices, in the CRI's own field or in an annotation."""

import zlib
from collections.abc import Collection, Sequence

from devplugin.edits.records import ContainerEdits


def naming(names: Sequence[str], via: Collection[str], prefix: str, what: str) -> ContainerEdits:
    """`what` keeps the annotations of one container's answers apart."""
    key = f"{prefix}devplugin_{zlib.crc32(what.encode()):08x}"
    return ContainerEdits(
        annotations={key: ",".join(names)} if "cdi-annotations" in via else {},
        cdi_devices=tuple(names) if "cdi-cri" in via else (),
    )
