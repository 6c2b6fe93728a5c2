"""Another program's YAML or JSON, as values that know where they stand."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import yaml

from devplugin.config.reader import MAX_VALUES, compose, one_reading
from devplugin.model import InputError
from devplugin.model.errors import unknown

T = TypeVar("T")
MAX_DOCUMENTS = 100
_MAX_DEPTH = 32  # with aliases expanded
_TRUE, _FALSE = ("true", "t", "1", "yes", "y", "on"), ("false", "f", "0", "no", "n", "off", "")


class Notes:
    """What the operator must know about an import, each thing once."""

    def __init__(self) -> None:
        self._notes: dict[str, None] = {}

    def add(self, about: "Value | str", effect: str) -> None:
        self._notes[f"{about.name if isinstance(about, Value) else about}: {effect}"] = None

    def __iter__(self) -> Iterator[str]:
        return iter(self._notes)


@dataclass(frozen=True)
class Value:
    """A scalar, list or mapping from another program's file, with its place for messages.

    Scalars stay text: the setting decides how one is read, not YAML's guess.
    """

    data: "str | list[Value] | dict[str, Value] | None"
    source: str
    line: int = field(default=0, compare=False)
    path: str = ""

    def __bool__(self) -> bool:
        return self.data is not None

    def __getitem__(self, key: str) -> "Value":
        """Looks up a key in any letter case, as Go does. A missing key gives an empty value."""
        found = [value for name, value in self.pairs().items() if name.lower() == key.lower()]
        if len(found) > 1:
            raise found[1].error("given twice; keep one")
        return found[0] if found else Value(None, self.source, self.line, _below(self.path, key))

    def at(self, path: str) -> "Value":
        """Looks up `a.b.c`. This may be any program's file, so other shapes give an empty value."""
        found = self
        for key in path.split("."):
            is_mapping = isinstance(found.data, dict)
            found = (found if is_mapping else replace(found, data=None))[key]
        return found

    def plain(self) -> object:
        """The data alone, without the places."""
        if isinstance(self.data, dict):
            return {key: value.plain() for key, value in self.data.items()}
        return [item.plain() for item in self.data] if isinstance(self.data, list) else self.data

    def agree(self, other: "Value | None") -> "Value":
        """Returns this value, unless `other` gives the same setting a different one."""
        if other and str(other.plain()).strip() != str(self.plain()).strip():
            raise self.error(f"{other.source} gives it another value; keep one")
        return self

    @property
    def name(self) -> str:
        return f"{self.source}: {self.path}" if self.path else self.source

    def error(self, message: str) -> InputError:
        place = (self.source, self.line and f"line {self.line}", self.path, message)
        return InputError(": ".join(part for part in place if part))

    def build(self, make: Callable[..., T], *arguments: Any, **settings: Any) -> T:
        """Calls `make`, and reports its ValueError at this value's place."""
        try:
            return make(*arguments, **settings)
        except ValueError as error:
            raise self.error(str(error)) from None

    def pairs(self) -> dict[str, "Value"]:
        if isinstance(self.data, str | list):
            raise self.error("expected `key: value` pairs")
        return self.data or {}

    def items(self) -> list["Value"]:
        """The items of a list. A single item may stand without its list."""
        if isinstance(self.data, list):
            return self.data
        return [self] if self else []

    def text(self) -> str:
        if isinstance(self.data, dict | list):
            raise self.error("expected a single value")
        return (self.data or "").strip()

    def words(self) -> list["Value"]:
        """The items of a list, or of a text with commas."""
        words = (word.strip() for item in self.items() for word in item.text().split(","))
        return [Value(word, self.source, self.line, self.path) for word in words if word]

    def choice(self, *valid: str) -> Any:
        """The one of `valid` that this value names. The first is the default."""
        if (text := self.text().lower() or valid[0]) not in valid:
            raise self.error(unknown("value", self.text(), valid))
        return text

    def is_on(self) -> bool:
        if self.text().lower() not in _TRUE + _FALSE:
            raise self.error(unknown("value", self.text(), ("true", "false")))
        return self.text().lower() in _TRUE

    def number(self, least: int = 0) -> int:
        text = self.text() or "0"
        if not re.fullmatch(r"[0-9]{1,18}", text) or int(text) < least:
            raise self.error(f"expected a whole number, {least} or more; found {self.text()!r}")
        return int(text)

    def others(self, known: Iterable[str]) -> dict[str, "Value"]:
        """The pairs whose key is not `known`, in any letter case."""
        folded = {key.lower() for key in known}
        return {key: value for key, value in self.pairs().items() if key.lower() not in folded}

    def note_others(self, known: Iterable[str], notes: Notes) -> None:
        """Adds a note for each key that is not `known`."""
        for value in self.others(known).values():
            notes.add(value, "an unknown key; left out.")


def documents(text: str, source: str, count: Iterator[int]) -> list[Value]:
    """Parses YAML or JSON into its documents, without the empty ones.

    `count` numbers the values, so that one limit holds for a file and all the texts inside it.
    """
    text = text.replace("\N{NO-BREAK SPACE}", " ")
    try:
        return _documents(text, source, count)
    except InputError:
        if "\t" not in text:
            raise
    texts = (text.expandtabs(width) for width in (2, 4, 8))  # PyYAML refuses tabs, even in JSON
    return one_reading(lambda spaced: _documents(spaced, source, count), texts, source)


def _documents(text: str, source: str, count: Iterator[int]) -> list[Value]:
    parts = re.split(r"(?m)^---(?=\s|$)", text)
    if len(parts) > MAX_DOCUMENTS:
        raise InputError(f"{source}: more than the limit of {MAX_DOCUMENTS} YAML documents")
    found, lines = [], 0

    def convert(node: yaml.Node, path: str, depth: int) -> Value:
        line = node.start_mark.line + 1
        if next(count) > MAX_VALUES or depth > _MAX_DEPTH:
            limits = f"{MAX_VALUES} values or {_MAX_DEPTH} levels"
            raise InputError(f"{source}: line {line}: over the limit of {limits}")
        if isinstance(node, yaml.ScalarNode):
            return Value(None if node.tag.endswith(":null") else node.value, source, line, path)
        if isinstance(node, yaml.SequenceNode):
            items = [convert(item, f"{path}[{i}]", depth + 1) for i, item in enumerate(node.value)]
            return Value(items, source, line, path)
        pairs: dict[str, Value] = {}
        for key_node, value_node in node.value:
            key = convert(key_node, path, depth + 1).text()
            value = convert(value_node, _below(path, key), depth + 1)
            if key in pairs:
                raise value.error("given twice; keep one")
            pairs[key] = value
        for merged in pairs.pop("<<").items() if "<<" in pairs else ():
            pairs = merged.pairs() | pairs
        return Value(pairs, source, line, path)

    for part in parts:
        if re.search(r"(?m)^[ \t]*[^#%\s]", part):
            found.append(convert(compose("\n" * lines + part, source), "", 0))
        lines += part.count("\n")
    return found


def _below(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key
