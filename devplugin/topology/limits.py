"""What every format demands of the devices that it describes."""

from collections.abc import Collection

from devplugin.model import InputError
from devplugin.model.ids import UNIT_MARK

MAX_DEVICES = 1024
MAX_NVLINKS = 999
MAX_NAME = 63  # the kubelet's limit on a device ID


def check_count(devices: Collection[object]) -> None:
    if len(devices) > MAX_DEVICES:
        raise InputError(f"{len(devices)} devices are more than the limit of {MAX_DEVICES}")


def check_name(name: str, place: str) -> None:
    """IDs and names end up in comma-separated variables, and `::` marks a replica."""
    plain = name.isprintable() and not any(mark in name for mark in (" ", ",", UNIT_MARK))
    if not (plain and 0 < len(name) <= MAX_NAME):
        raise InputError(
            f"{place}: {name[: MAX_NAME + 1]!r} cannot name a device; use 1 to {MAX_NAME} "
            "printable characters, without spaces, commas or '::'"
        )
