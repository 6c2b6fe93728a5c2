"""The annotation `devplugin/rails`, with which a job's pods get the same rails on every node."""

import contextlib
import re

from devplugin.model import InputError, PodSpec
from devplugin.model.errors import printable
from devplugin.resources import Resources

MAX_CHARACTERS = 256
_SPAN = re.compile(r"([0-9]{1,3})(?:-([0-9]{1,3}))?")


def parse_rails(text: str, source: str = "the annotation devplugin/rails") -> frozenset[int]:
    """Returns the positions in a list such as `0-3, 6`. Raises InputError."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{source}: over the limit of {MAX_CHARACTERS} characters")
    positions: set[int] = set()
    for word in text.replace(",", " ").split():
        match = _SPAN.fullmatch(word)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else ()
        if not span:
            wrong = printable(word[:40])
            raise InputError(f"{source}: {wrong!r} is not a number or range of rails, such as 0-3")
        positions.update(span)
    return frozenset(positions)


def rail_devices(resources: Resources, spec: PodSpec | None) -> frozenset[str] | None:
    """The GPUs and NICs of the rails that the pod names; None if it names none that can be read."""
    with contextlib.suppress(InputError):  # the pod's owner is told in an Event
        if positions := parse_rails(spec.rails if spec else ""):
            named = (rail for n, rail in enumerate(resources.rails) if n in positions)
            return frozenset[str]().union(*named)
    return None


def lacking_rails(resources: Resources, text: str) -> str | None:
    """Says so if the node does not have all the rails that `text` names."""
    with contextlib.suppress(InputError):
        if max(parse_rails(text), default=-1) >= (count := len(resources.rails)):
            return f"the node has only rails 0-{count - 1}" if count else "the node has no rails"
    return None
