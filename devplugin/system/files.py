"""Reading text as people save it, and writing so that a crash leaves the old or the new."""

import codecs
import os
import tempfile
from pathlib import Path

from devplugin.model import InputError

MAX_BYTES = 4 << 20
MAX_FILES = 256


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with a byte-order mark (PowerShell's `>`), with any line endings."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_BYTES >> 20} MiB")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}: line {line}: not UTF-8 text; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_folder(path: Path) -> dict[str, str]:
    """Its files by name. A mounted ConfigMap keeps its own affairs in names with a leading dot."""
    try:
        files = [
            file for file in path.iterdir() if not file.name.startswith(".") and file.is_file()
        ]
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}") from None
    if len(files) > MAX_FILES:
        raise InputError(f"{path}: more than the limit of {MAX_FILES} files")
    return {file.name: read_text(file) for file in files}


def write_atomically(path: Path, text: str, mode: int = 0o600) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fchmod(descriptor, mode)
            os.fsync(descriptor)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)
