"""Sets up logging: one line for each record, whatever its text, and never a wait for the reader."""

import contextlib
import json
import logging
import os
import queue
import threading
from datetime import UTC, datetime

from devplugin.model.errors import printable

dropped_lines = 0
"""How many lines stderr did not take in time."""
_MAX_WAITING_LINES = 2000
_FLUSH_SECONDS = 1
_STDERR = 2


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message, level = record.getMessage(), record.levelname.lower()
        trace = self.formatException(record.exc_info) if record.exc_info else None
        if self._as_json:
            fields = {"time": time, "level": level, "logger": record.name, "message": message}
            return json.dumps(fields | {"exception": trace} if trace else fields)
        line = f"{time} {level:7} {printable(message)}"
        return "\n    ".join([line, *map(printable, trace.splitlines())]) if trace else line


class _Handler(logging.Handler):
    """Writes to stderr on a thread. While the reader lags too far, lines are dropped and counted.

    It bypasses `sys.stderr`, whose lock a stuck write would hold when the interpreter exits.
    """

    def __init__(self) -> None:
        super().__init__()
        self._waiting = queue.Queue[str | threading.Event](_MAX_WAITING_LINES)
        self._dropped = 0
        """How many lines have been dropped since the last that was not."""
        threading.Thread(target=self._write, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record)
            if self._dropped:
                gap = f"Dropped {self._dropped} lines of this log, since nobody read it"
                notice = logging.LogRecord(__name__, logging.WARNING, "", 0, gap, None, None)
                text = f"{self.format(notice)}\n{text}"
            self._waiting.put_nowait(text)
            self._dropped = 0
        except Exception:  # a full queue, or a record that cannot be formatted
            self._dropped += 1
            _count_dropped()

    def flush(self) -> None:
        """Gives the waiting lines a moment to be written. `logging` calls it at exit."""
        with contextlib.suppress(queue.Full):
            self._waiting.put(written := threading.Event(), timeout=_FLUSH_SECONDS)
            written.wait(_FLUSH_SECONDS)

    def _write(self) -> None:
        while True:
            if isinstance(item := self._waiting.get(), threading.Event):
                item.set()
                continue
            rest = f"{item}\n".encode(errors="backslashreplace")
            try:
                while rest:
                    rest = rest[os.write(_STDERR, rest) :]
            except OSError:
                _count_dropped()


def _count_dropped() -> None:
    global dropped_lines
    dropped_lines += 1


def configure(style: str, level: str) -> None:
    handler = _Handler()
    handler.setFormatter(_Formatter(as_json=style == "json"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("devplugin").setLevel(level.upper())
