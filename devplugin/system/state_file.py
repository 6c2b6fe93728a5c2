"""A small file in the state folder. Trouble with it is a warning, never a reason to stop."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from devplugin.model import InputError
from devplugin.system.files import read_text, write_atomically

log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass
class StateFile(Generic[T]):
    path: Path
    parse: Callable[[str], T]
    dump: Callable[[T], str]
    failing: bool = field(default=False, init=False)
    """The last save failed, and has been warned of."""

    @staticmethod
    def of_json(path: Path, shape: type[T]) -> StateFile[T]:
        return StateFile(
            path,
            parse=lambda text: msgspec.json.decode(text, type=shape),
            dump=lambda value: msgspec.json.encode(value).decode(),
        )

    def load(self) -> T | None:
        """A damaged file is set aside, so that the next save does not destroy the evidence."""
        try:
            return self.parse(read_text(self.path)) if self.path.exists() else None
        except (InputError, OSError, RecursionError, msgspec.DecodeError) as error:
            aside = self.path.with_name(f"{self.path.name}.damaged")
            log.warning("Setting %s aside as %s: %s", self.path, aside.name, error)
            with contextlib.suppress(OSError):
                self.path.replace(aside)
            return None

    def save(self, value: T) -> None:
        try:
            write_atomically(self.path, self.dump(value))
        except OSError as error:
            if not self.failing:
                log.warning(
                    "Cannot write %s (%s); a restart will forget it", self.path, error.strerror
                )
            self.failing = True
        else:
            self.failing = False
