"""Reports for people, and what they share.

Lines are rich's `Text`, never its markup, since devices and files supply the words.
"""

import textwrap
from collections.abc import Iterator

from rich.text import Text

from devplugin.model.errors import printable


def hanging(lead: str, text: str, width: int) -> Iterator[Text]:
    """`text` after `lead`, wrapped between words to stay clear of it."""
    lead = printable(lead)
    lines = textwrap.wrap(
        printable(text),
        width,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return map(Text, lines)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
