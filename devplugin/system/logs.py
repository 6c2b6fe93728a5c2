"""Sets up logging: one line for each record, whatever a device or a pod put into its text."""

import json
import logging
from datetime import UTC, datetime

from devplugin.model.errors import printable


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


def configure(style: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json=style == "json"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("devplugin").setLevel(level.upper())
