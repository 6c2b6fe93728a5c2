"""Which CDI devices the host's specs define. It only reads."""

import logging
from collections.abc import Iterable
from pathlib import Path

import msgspec
import yaml

from devplugin.config.reader import nests_deeper
from devplugin.model import InputError
from devplugin.system.files import MAX_FILES, read_text

log = logging.getLogger(__name__)

_MAX_DEPTH = 32


class _Device(msgspec.Struct):
    name: str


class _Spec(msgspec.Struct):
    kind: str
    devices: list[_Device]


class CdiSpecs:
    """The spec files in the runtime's CDI folders."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self._folders = tuple(folders)
        self._read: dict[tuple[Path, int, int, int], frozenset[str]] = {}

    def names(self) -> frozenset[str]:
        """The devices, each as `vendor/class=device`. Only a changed file is parsed again."""
        read = {}
        for folder in self._folders:
            files = (path for kind in ("json", "yaml") for path in sorted(folder.glob(f"*.{kind}")))
            for path, _ in zip(files, range(4 * MAX_FILES), strict=False):
                try:
                    stat = path.stat()
                except OSError:
                    continue
                key = path, stat.st_ino, stat.st_mtime_ns, stat.st_size
                read[key] = self._read[key] if key in self._read else _names(path)
        self._read = read
        return frozenset().union(*read.values())


def _names(path: Path) -> frozenset[str]:
    try:
        text = read_text(path)
        if path.suffix == ".json":
            spec = msgspec.json.decode(text, type=_Spec)
        else:
            spec = msgspec.convert(_yaml(text), _Spec)
    except (InputError, RecursionError, ValueError, yaml.YAMLError) as error:
        log.warning("%s is no CDI spec: %s", path, error)
        return frozenset()
    return frozenset(f"{spec.kind}={device.name}" for device in spec.devices)


def _yaml(text: str) -> object:
    """Parses with every scalar as text, or the MIG device `0:1` would be a number in base 60."""
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    if nests_deeper(text, loader, _MAX_DEPTH):
        raise ValueError(f"nested deeper than the limit of {_MAX_DEPTH} levels")
    return yaml.load(text, loader)
