"""XML as a tree of `Element`s of bounded size: what the NCCL and hwloc readers share."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from xml.parsers import expat

from msgspec import Struct, field

from devplugin.model import Device, InputError
from devplugin.model.machine import check_count

MAX_DEPTH = 32
MAX_ELEMENTS = 20_000

_DTD_NAME = re.compile(r"<!DOCTYPE[^\[<>]*>", re.IGNORECASE)  # one that declares nothing itself


class Element(Struct, frozen=True, eq=False):
    """An XML element with its line number. Tags and attribute names are in lower case."""

    tag: str
    attributes: dict[str, str]
    line: int
    children: list[Element] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    """What stands between its tags, in pieces."""

    def all(self, *path: str) -> Iterator[Element]:
        """The elements at this path of tags below it."""
        for child in self.children:
            if child.tag == path[0]:
                yield from child.all(*path[1:]) if path[1:] else [child]

    def number(self, name: str, least: int = 0, most: int = 2**31 - 1) -> int | None:
        if not (text := self.attributes.get(name)):
            return None
        if re.fullmatch(r"-?[0-9]{1,10}", text) and least <= int(text) <= most:
            return int(text)
        raise self.error(f"{name} is {text[:20]!r}; give a whole number from {least} to {most}")

    def error(self, cause: str) -> InputError:
        return InputError(f"line {self.line}: <{self.tag[:20]}>: {cause}")


def recognises(text: str) -> bool:
    """Whether `text` is meant as XML. A logged table may have tags too: `[1,0]<stdout>:`."""
    return bool(re.search(r"<(?:\?xml|!DOCTYPE|system|graphs|cpu|topology)[\s>]", text, re.I))


def read_xml(text: str) -> Element:
    """Parses XML into its root element. No DTD is loaded, and no entity is expanded."""
    # Prompts and code fences may surround it, and a declaration may follow nothing, not a space.
    opening = re.search(r"^[ \t\ufeff]*(?=<)", text, re.MULTILINE)
    start = opening.end() if opening else 0
    skipped = text.count("\n", 0, start)
    body = re.sub(r"(?<=>)[^<>]*\Z", "", text[start:]).replace("\xa0", " ")
    # If expat saw the name of a DTD, it would pass over unknown entities in silence.
    body = _DTD_NAME.sub(lambda found: "\n" * found[0].count("\n"), body)
    parser, count = expat.ParserCreate(), itertools.count(1)
    path = [Element("", {}, 0)]

    def refusal(cause: str) -> InputError:
        return InputError(f"line {skipped + parser.CurrentLineNumber}: {cause}")

    def doctype(*_: object) -> None:
        raise refusal("DTDs and entities are not read; remove the <!DOCTYPE>")

    def enter(tag: str, attributes: dict[str, str]) -> None:
        if len(path) > MAX_DEPTH:
            raise refusal(f"nested deeper than the limit of {MAX_DEPTH} elements")
        if next(count) > MAX_ELEMENTS:
            raise refusal(f"more than the limit of {MAX_ELEMENTS} elements")
        tidy = {name.lower(): value.strip() for name, value in attributes.items()}
        path.append(Element(tag.lower(), tidy, skipped + parser.CurrentLineNumber))
        path[-2].children.append(path[-1])

    parser.StartDoctypeDeclHandler = doctype
    parser.StartElementHandler = enter
    parser.CharacterDataHandler = lambda piece: path[-1].text.append(piece)
    parser.EndElementHandler = lambda tag: path.pop()
    try:
        parser.Parse(body, True)
    except expat.ExpatError as error:
        cause = expat.ErrorString(error.code)
        raise refusal(f"not well-formed XML: {cause}; copy the whole file again") from None
    return path[0].children[0]


def check_devices(devices: Sequence[tuple[Device, Element]]) -> None:
    """Refuses too many devices, and the element whose device has an earlier one's name."""
    check_count(devices)
    taken: set[str] = set()
    for device, element in devices:
        names = {device.id, device.name, device.pci_address or device.id}
        if twice := taken & names:
            raise element.error(f"an earlier device is {min(twice)} too; make them differ")
        taken |= names
