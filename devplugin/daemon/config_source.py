"""Follows the config file, and keeps the last good version of it across restarts."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from devplugin.config import Config, loads
from devplugin.host.files import read_text
from devplugin.host.state import StateFile
from devplugin.model import InputError
from devplugin.strategy.registry import Strategies

log = logging.getLogger(__name__)

# Polling sees every way that a file gets replaced, a ConfigMap's swap of symlinks included.
_POLL_SECONDS = 0.25
_SETTLE_SECONDS = 0.05


@dataclass(frozen=True)
class Loaded:
    config: Config
    strategies: Strategies

    @classmethod
    def parse(cls, text: str, source: str) -> "Loaded":
        made: list[Strategies] = []
        return cls(loads(text, source, lambda config: made.append(Strategies(config))), made[0])


class _LastGood(msgspec.Struct):
    version: Literal[1]
    text: str


class ConfigSource:
    def __init__(self, path: Path | None, state_dir: Path) -> None:
        """Raises InputError if the file is bad and no earlier version of it was good."""
        self.current = Loaded(Config(), Strategies(Config()))
        self.error: str | None = None
        """Why the file as it now stands is not in force."""
        self._path = path
        self._last_good = StateFile.of_json(state_dir / "last-good-config.json", _LastGood)
        self._asked = asyncio.Event()
        self._seen: str | InputError = ""
        if path:
            self._start()

    def reload(self) -> None:
        self._asked.set()

    async def changes(self) -> AsyncIterator[Loaded]:
        while self._path:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._asked.wait(), _POLL_SECONDS)
            if repr(found := self._read()) == repr(self._seen) and not self._asked.is_set():
                continue
            await asyncio.sleep(_SETTLE_SECONDS)
            if repr(found) != repr(self._read()):
                continue  # it is still being written
            self._asked.clear()
            self._seen = found
            try:
                self.current = await asyncio.to_thread(self._accept, found)
            except InputError as error:
                self._refuse(error)
            else:
                self.error = None
                log.info("Loaded %s", self._path)
                yield self.current

    def _start(self) -> None:
        self._seen = self._read()
        try:
            self.current = self._accept(self._seen)
        except InputError as error:
            if (saved := self._last_good.load()) is None:
                raise
            try:
                self.current = Loaded.parse(saved.text, str(self._last_good.path))
            except InputError:
                raise error from None
            self._refuse(error)

    def _read(self) -> str | InputError:
        assert self._path
        try:
            return read_text(self._path)
        except InputError as error:
            return error

    def _accept(self, found: str | InputError) -> Loaded:
        if isinstance(found, InputError):
            raise found
        loaded = Loaded.parse(found, str(self._path))
        self._last_good.save(_LastGood(version=1, text=found))
        return loaded

    def _refuse(self, error: InputError) -> None:
        self.error = str(error)
        log.error("Keeping the last good config: %s", error)
