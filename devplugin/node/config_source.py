"""Follows the config, and keeps the last good version of it across restarts."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Literal, Self

import msgspec
from msgspec import Struct

from devplugin.config import Config, loads
from devplugin.kube import Events
from devplugin.model import InputError
from devplugin.node.config_origin import Origin, Text
from devplugin.strategy.registry import Strategies
from devplugin.system.files import StateFile
from devplugin.system.worker import Worker, in_thread

log = logging.getLogger(__name__)

# Polling sees every way that a file gets replaced, a ConfigMap's swap of symlinks included.
_POLL_SECONDS = 0.25
_SETTLE_SECONDS = 0.05

Adapt = Callable[[Config], Config]
"""Fits a config to the API that is served, or raises Invalid."""


class LoadedConfig(Struct, frozen=True):
    """A valid config, with its strategies built."""

    config: Config
    strategies: Strategies
    source: str = "the defaults"
    text: str = "version: 1"
    name: str | None = None
    """Among the named configs."""

    @classmethod
    def parse(
        cls, text: str, source: str, name: str | None = None, adapt: Adapt = lambda config: config
    ) -> Self:
        made: list[tuple[Config, Strategies]] = []
        loads(text, source, lambda config: made.append((adapt(config), Strategies(config))))
        return cls(*made[0], source, text, name)


class _LastGood(msgspec.Struct):
    version: Literal[1]
    text: str
    name: str | None = None


class ConfigSource:
    """The config in force. A bad edit leaves the last good one in force, and sets `error`."""

    def __init__(
        self,
        origin: Origin | None,
        state_dir: Path,
        seconds: float,
        events: Events | None = None,
        adapt: Adapt = lambda config: config,
    ) -> None:
        self._parse_text = partial(LoadedConfig.parse, adapt=adapt)
        self.current = LoadedConfig(adapt(Config()), Strategies(Config()))
        self.error: str | None = None
        """Why the config as it now stands is not in force."""
        self._origin, self._seconds, self._events = origin, seconds, events
        self._last_good = StateFile.of_json(state_dir / "last-good-config.json", _LastGood)
        self._unsaved: _LastGood | None = None
        self._asked = asyncio.Event()
        self._seen: Text | str = ""

    async def resume(self) -> bool:
        """Like `start`, without the API server: the last good config stands in for its word.

        False if there is none. Either way, `start` must follow.
        """
        if not (self._origin and self._origin.needs_api):
            await self.start()
            return True
        last_good = await self._parse_saved(self._last_good.load())
        self.current = last_good or self.current
        return last_good is not None

    async def start(self) -> None:
        """Loads the config. Raises InputError if it is bad and no earlier version was good."""
        if self._origin is None or self._seen:
            return
        saved = self._last_good.load()
        await self._origin.wait(saved.name if saved else None)
        self._seen = self._read()
        try:
            self._accept(await self._parse(self._seen))
        except InputError as error:
            if (last_good := await self._parse_saved(saved)) is None:
                self._post(f"The plugin cannot start: {error}")
                raise
            self.current = last_good
            self._refuse(error)

    def reload(self) -> None:
        self._asked.set()

    async def follow(
        self,
        apply: Callable[[LoadedConfig], Awaitable[None]],
        show_error: Callable[[str | None], None],
    ) -> None:
        """Applies each good new version, until cancelled. One that `apply` fails on is bad."""
        show_error(self.error)
        with Worker("config") as reader:
            while self._origin:
                if unsaved := self._unsaved:
                    is_saved = await in_thread(self._last_good.save, unsaved)
                    self._unsaved = None if is_saved else unsaved
                if found := await self._poll(reader):
                    await self._try(found, apply)
                    show_error(self.error)

    async def _poll(self, reader: Worker) -> Text | str | None:
        """Waits a moment, and returns what `_read` gives if that is new or was asked for."""

        async def read() -> Text | str:
            try:
                async with asyncio.timeout(self._seconds):
                    return await reader.call(self._read)
            except TimeoutError:
                return "a read of the config hangs"

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS):
                await self._asked.wait()
        if (found := await read()) == self._seen and not self._asked.is_set():
            return None
        await asyncio.sleep(_SETTLE_SECONDS)
        if found != await read():
            return None  # it is still being written
        self._asked.clear()
        self._seen = found
        return found

    async def _try(
        self, found: Text | str, apply: Callable[[LoadedConfig], Awaitable[None]]
    ) -> None:
        try:
            loaded = await self._parse(found)
        except InputError as error:
            self._refuse(error)
            return
        try:
            await apply(loaded)
        except Exception as error:
            self._refuse(_unforeseen(loaded.source, error))
            await apply(self.current)
        else:
            self._accept(loaded)

    def _read(self) -> Text | str:
        """The text, or why there is none."""
        assert self._origin
        try:
            return self._origin.read()
        except InputError as error:
            return str(error)

    def _accept(self, loaded: LoadedConfig) -> None:
        self.current, self.error = loaded, None
        self._unsaved = _LastGood(version=1, text=loaded.text, name=loaded.name)
        log.info("Loaded %s", loaded.source)

    async def _parse(self, found: Text | str) -> LoadedConfig:
        """Raises InputError, and nothing else: no config may end the plugin or hold it up."""
        if isinstance(found, str):
            raise InputError(found)
        try:
            async with asyncio.timeout(self._seconds):
                return await in_thread(self._parse_text, found.text, found.source, found.name)
        except InputError:
            raise
        except TimeoutError:
            late = f"its stages took over {self._seconds:g} s to import and construct"
            raise InputError(f"{found.source}: {late}") from None
        except Exception as error:
            raise _unforeseen(found.source, error) from None

    async def _parse_saved(self, saved: _LastGood | None) -> LoadedConfig | None:
        with contextlib.suppress(InputError):
            return await self._parse(Text(str(self._last_good.path), saved.text)) if saved else None
        return None

    def _refuse(self, error: InputError) -> None:
        self.error = str(error)
        log.error("Keeping the last good config: %s", error)
        self._post(f"Keeping the last good config: {error}")

    def _post(self, message: str) -> None:
        if self._events:
            self._events.about_node("ConfigRefused", message, warning=True)


def _unforeseen(source: str, error: Exception) -> InputError:
    log.error("A bug of ours: a config cannot be used", exc_info=error)
    return InputError(f"{source}: it meets a bug of ours: {error!r:.200}")
