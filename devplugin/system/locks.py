"""File locks, by which instances that share a state folder keep out of each other's way.

The kernel drops a lock when its process ends, so a killed instance leaves nothing to clean up.
"""

import asyncio
import contextlib
import fcntl
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path

_RETRY_SECONDS = 0.001


@contextlib.contextmanager
def locked(path: Path, seconds: float, kind: int = fcntl.LOCK_EX) -> Iterator[None]:
    """Holds a lock on `path`, which it makes. Raises OSError if that takes over `seconds`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + seconds
    with path.open("a") as file:
        while True:
            try:
                fcntl.flock(file, kind | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(_RETRY_SECONDS)
        yield


@contextlib.asynccontextmanager
async def awaited_lock(path: Path) -> AsyncIterator[None]:
    """Holds a lock on `path` as soon as it is free; or none, if the file cannot be made."""
    with contextlib.ExitStack() as held:
        while True:
            try:
                held.enter_context(locked(path, 0))
            except BlockingIOError:
                await asyncio.sleep(10 * _RETRY_SECONDS)
                continue
            except OSError:
                pass
            break
        yield


def shared(path: Path) -> contextlib.AbstractContextManager[None]:
    """A lock that any number may hold at once, and that `is_held` sees."""
    return locked(path, 0.1, fcntl.LOCK_SH)  # `is_held` takes the lock for a moment


def is_held(path: Path, by_anyone: bool = True) -> bool:
    """Whether a live process has a lock on `path`; or, if not `by_anyone`, an exclusive one."""
    try:
        with path.open() as file:
            fcntl.flock(file, (fcntl.LOCK_EX if by_anyone else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


@contextlib.contextmanager
def newest_instance(folder: Path) -> Iterator[Callable[[], bool]]:
    """Yields a test of whether this is the newest live instance to have entered with `folder`.

    Each holds a lock on a numbered file there. While the folder cannot be written, nobody can tell,
    so the test says yes; it joins the others as soon as it can.
    """
    own: Path | None = None

    def is_newest() -> bool:
        nonlocal own
        try:
            if own is None or not own.exists():
                cleanup.close()
                own = _join(folder, cleanup)
            return all(path <= own for path in _living(folder))
        except OSError:
            return True

    with contextlib.ExitStack() as cleanup:
        is_newest()
        yield is_newest


def _join(folder: Path, cleanup: contextlib.ExitStack) -> Path:
    number = max((int(path.stem) for path in _living(folder)), default=0) + 1
    own = folder / f"{number:09}.{secrets.token_hex(4)}"
    newborn = own.with_name(f"new-{own.name}")  # unlocked, it would pass for a dead instance's
    cleanup.enter_context(locked(newborn, 0))
    newborn.rename(own)
    return own


def _living(folder: Path) -> Iterator[Path]:
    """The files of the live instances. It deletes the others on its way."""
    for path in folder.glob("[0-9]" * 9 + ".????????"):
        if is_held(path, by_anyone=False):
            yield path
        else:
            with contextlib.suppress(OSError):
                path.unlink()
