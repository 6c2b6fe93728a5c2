"""Reads `KEY=value` lines, as `env` prints them, /proc holds them, or a shell script sets them."""

import contextlib
import re
import shlex
from collections.abc import Collection

from devplugin.tools.migrate.values import Notes, Value

_START = r"(?:(?:export|declare[ \t]+-x)[ \t]+)?"
_ASSIGNMENT = re.compile(rf"{_START}([A-Za-z_][\w.-]*)[ \t]*=(.*)", re.ASCII)


def looks_like(text: str) -> bool:
    """Indented assignments do not count, for a manifest may hold a script."""
    return any(_ASSIGNMENT.match(line) for line in text.lstrip().split("\n"))


def read(text: str, source: str, known: Collection[str], notes: Notes) -> dict[str, Value]:
    """Only a line about a `known` variable must be well formed: `env` prints others raw."""
    found = {}
    for number, whole in enumerate(re.split(r"[\n\0]", text), 1):
        line = whole.replace("\N{NO-BREAK SPACE}", " ").strip()
        if not line or line.startswith("#"):
            continue
        if not (match := _ASSIGNMENT.fullmatch(line)):
            if any(word in known for word in re.findall(r"\w+", line)):
                raise Value(line, source, number).error("expected KEY=value")
            notes.add(source, f"line {number} is not KEY=value; left out.")
            continue
        for name, value in _assignments(match[1], match[2].strip()):
            found[name.upper()] = Value(value, source, number, name.upper())
    return found


def _assignments(name: str, rest: str) -> list[tuple[str, str]]:
    """A shell's line may have quotes, a comment and more assignments. Any other is taken raw."""
    if rest.startswith(("'", '"')) or re.search(r"\s", rest):
        with contextlib.suppress(ValueError):
            first, *others = shlex.split(f"={rest}", comments=True)
            more = [(m[1], m[2]) for word in others if (m := _ASSIGNMENT.fullmatch(word))]
            if len(more) == len(others):
                return [(name, first[1:]), *more]
    return [(name, rest.partition(" #")[0])]
