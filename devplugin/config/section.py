"""What the settings are declared with. The reader, the schema and the reference derive from them.

A `__post_init__` raises ValueError for what the types cannot say; the reader adds the place.
"""

import re
from collections.abc import Iterable
from typing import Any

from msgspec import Meta, Struct

_RESOURCE = re.compile(
    r"[a-z0-9]([-a-z0-9.]{0,242}[a-z0-9])?/[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?", re.ASCII
)


def doc(description: str, **constraints: Any) -> Meta:
    return Meta(description=description, **constraints)


def check_resource(name: str) -> None:
    if not _RESOURCE.fullmatch(name) or "kubernetes.io/" in name or name.startswith("requests."):
        raise ValueError(f"the kubelet would refuse the resource {name!r}; write it as domain/name")


class Section(Struct, frozen=True, kw_only=True, rename="camel", forbid_unknown_fields=True):
    pass


def repeated(names: Iterable[str]) -> str | None:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            return name
        seen.add(name)
    return None
