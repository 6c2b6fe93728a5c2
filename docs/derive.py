"""Rewrites the tables that stand between `<!-- derived: NAME -->` and `<!-- end -->` in docs/."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import msgspec

from devplugin.cli import serve
from devplugin.config import Config
from devplugin.daemon.metrics import Counts
from devplugin.daemon.status import Status

_BLOCK = re.compile(r"(<!-- derived: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _table(header: Sequence[str], rows: Iterator[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def _type(schema: dict[str, Any]) -> str:
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return f"[{name}](#{name.lower()})"
    if "anyOf" in schema:
        return " or ".join(_type(each) for each in schema["anyOf"] if each.get("type") != "null")
    if "enum" in schema:
        return " or ".join(f"`{value}`" for value in schema["enum"])
    if inner := schema.get("items") or schema.get("additionalProperties"):
        return f"{'list' if 'items' in schema else 'map'} of {_type(inner)}"
    return str(schema["type"])


def _settings() -> str:
    def rows(section: dict[str, Any]) -> Iterator[list[str]]:
        for key, value in section["properties"].items():
            default = value.get("default")
            shown = "" if default in (None, (), [], {}) else f"`{json.dumps(default)}`"
            shown = "required" if key in section["required"] else shown.replace('"', "")
            yield [f"`{key}`", _type(value), shown, value.get("description", "")]

    header, sections = ["Key", "Type", "Default", "Meaning"], []
    for name, section in msgspec.json.schema(Config)["$defs"].items():
        body = _type(section) + "\n"
        if "properties" in section:
            body = f"{section['description']}\n\n{_table(header, rows(section))}"
        sections.append(f"### {name}\n\n{body}")
    return "\n".join(sections)


def _flags() -> str:
    def rows() -> Iterator[list[str]]:
        for flag in serve.command.params:
            assert isinstance(flag, click.Option)
            value = ":".join(flag.default) if isinstance(flag.default, tuple) else flag.default
            default = f"`{value}`" if isinstance(value, str) else ""
            yield [f"`{flag.opts[0]}`", f"`{flag.envvar}`", default, flag.help or ""]

    return _table(["Flag", "Variable", "Default", "Meaning"], rows())


def _metrics() -> str:
    counts = Counts()
    nothing = Status(
        not_ready=None,
        config_source="",
        config_error=None,
        nvml=None,
        resources=[],
        devices=[],
        warnings=[],
    )
    counts.add_gauges(lambda: nothing, pod_names=True)
    rows = (
        [f"`{m.name}{'_total' * (m.type == 'counter')}`", m.type, m.documentation]
        for m in counts.registry.collect()
        if m.name.startswith("devplugin_")
    )
    return _table(["Metric", "Type", "Meaning"], rows)


_TABLES: dict[str, Callable[[], str]] = {
    "metrics": _metrics,
    "settings": _settings,
    "flags": _flags,
}


def derived(text: str) -> str:
    return _BLOCK.sub(lambda block: block[1] + _TABLES[block[2]]() + block[3], text)


if __name__ == "__main__":
    for page in Path(__file__).parent.glob("*.md"):
        page.write_text(derived(page.read_text()))
