"""A small JSON file in the state folder. Trouble with it is a warning, never a reason to stop."""

import contextlib
import logging
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from devplugin.host.files import read_text, write_atomically
from devplugin.model import InputError

log = logging.getLogger(__name__)
T = TypeVar("T")


class StateFile(Generic[T]):
    def __init__(self, path: Path, shape: type[T]) -> None:
        self.path, self._shape = path, shape

    def load(self) -> T | None:
        """A damaged file is set aside, so that the next save does not destroy the evidence."""
        try:
            if not self.path.exists():
                return None
            return msgspec.json.decode(read_text(self.path), type=self._shape)
        except (InputError, OSError, RecursionError, msgspec.DecodeError) as error:
            aside = self.path.with_name(f"{self.path.name}.damaged")
            log.warning("Setting %s aside as %s: %s", self.path, aside.name, error)
            with contextlib.suppress(OSError):
                self.path.replace(aside)
            return None

    def save(self, value: T) -> None:
        try:
            write_atomically(self.path, msgspec.json.encode(value).decode())
        except OSError as error:
            log.warning("Cannot write %s (%s); a restart will forget it", self.path, error.strerror)
