"""Of the instances that share a state folder, the youngest that is alive has the turn."""

import contextlib
import fcntl
import logging
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path

log = logging.getLogger(__name__)


@contextlib.contextmanager
def taking_turn(folder: Path) -> Iterator[Callable[[], bool]]:
    """Gives a test of whether it is ours. Each instance holds a lock on a numbered file."""
    with contextlib.ExitStack() as cleanup:
        try:
            own = _join(folder, cleanup)
        except OSError as error:
            log.warning("Cannot tell whether another instance publishes too: %s", error)
            own = None
        yield lambda: own is None or all(path <= own for path in _living(folder))


def _join(folder: Path, cleanup: contextlib.ExitStack) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    number = max((int(path.stem) for path in _living(folder)), default=0) + 1
    own = folder / f"{number:09}.{secrets.token_hex(4)}"
    newborn = own.with_name(f"new-{own.name}")  # unlocked, it would pass for a dead instance's
    fcntl.flock(cleanup.enter_context(newborn.open("x")), fcntl.LOCK_EX)
    newborn.rename(own)
    return own


def _living(folder: Path) -> Iterator[Path]:
    """Deletes the others on its way."""
    for path in folder.glob("[0-9]" * 9 + ".????????"):
        try:
            with path.open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            path.unlink()
        except BlockingIOError:
            yield path
        except OSError:
            continue
