"""Describes what devplugin declares: its flags, its config keys and `devplugin.strategy`.

Each is described by a set of facts, to which a later release may add. What a caller must supply is
a single fact, since that may not grow. `=word` is a choice.
"""

import dataclasses
import enum
import functools
import inspect
import json
import re
import typing

import click

from devplugin import strategy
from tests.released.rig import main, run


def flags(command=main, path="devplugin", parent=None):
    context = click.Context(command, parent, **command.context_settings)
    params = [param.to_info_dict() for param in command.get_params(context)]
    options = [p for p in params if p["param_type_name"] == "option"]
    arguments = [p for p in params if p not in options]
    described = {max(p["opts"], key=len): _flag(p) for p in options}
    described |= {f"argument {n}": _flag(p) for n, p in enumerate(arguments)}
    described["required"] = sum(p["required"] for p in params)
    found = {path: described}
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        found |= flags(command.get_command(context, name), f"{path} {name}", context)
    return found


def _flag(param):
    kind, default = param["type"], param["default"]
    facts = {name for name in param["opts"] if re.fullmatch(r"-\w", name)}
    facts |= {f"={choice}" for choice in kind.get("choices", ())}
    facts |= {f"{end} {kind[end]:g}" for end in ("min", "max") if kind.get(end) is not None}
    if param.get("is_flag"):
        facts.add("switch")
    elif "choices" not in kind:
        facts.add(kind["name"].removesuffix(" range"))
    default = " ".join(map(str, default)) if isinstance(default, list | tuple) else default
    facts.add(f"default {default}")
    traits = {
        f"${param['envvar']}": param["envvar"],
        "repeats": param["multiple"] or param["nargs"] == -1,
        "any case": kind.get("case_sensitive") is False,
    }
    return facts | {trait for trait, holds in traits.items() if holds}


def config_keys():
    """By dotted path, so that the names of the schema's definitions are free to change."""
    schema, found = json.loads(run("config", "schema").stdout), {}
    limits = "default", "minimum", "maximum", "minLength", "maxLength"

    def walk(node, path):
        facts = found.setdefault(path, set())
        facts |= {f"{key} {json.dumps(node[key])}" for key in limits if key in node}
        facts |= {f"={choice}" for choice in node.get("enum", ())}
        facts |= {node["type"]} if "type" in node else set()
        if "$ref" in node:
            walk(schema["$defs"][node["$ref"].rpartition("/")[2]], path)
        for choice in node.get("anyOf", ()):
            walk(choice, path)
        for key, step in ("items", "[]"), ("additionalProperties", ".*"):
            if node.get(key):
                walk(node[key], path + step)
        if "properties" in node:
            facts.add(f"requires {' '.join(sorted(node.get('required', ()))) or 'nothing'}")
        for key, value in node.get("properties", {}).items():
            walk(value, f"{path}.{key}")

    walk(schema, "$")
    return found


def exports():
    """The released types reach no type of ours that is not exported too."""
    named = {name: getattr(strategy, name) for name in strategy.__all__}
    return {
        name: _members(value) if inspect.isclass(value) else _spelled(value)
        for name, value in named.items()
    }


def _members(kind):
    traits = {base.__name__ for base in kind.__mro__[1:] if base.__name__ in strategy.__all__}
    traits |= {base.__name__ for base in (int, str, typing.Protocol) if base in kind.__mro__}
    members = {"is": traits}
    if issubclass(kind, enum.Enum):
        return members | {member.name: member.value for member in kind}
    if dataclasses.is_dataclass(kind):
        traits |= {"dataclass", "hashable" if kind.__hash__ else "unhashable"}
        members["fields"] = _signature(kind)
    for name, member in inspect.getmembers(kind):
        if name.startswith("_"):
            continue
        if isinstance(member, property | functools.cached_property):
            getter = member.fget if isinstance(member, property) else member.func
            members[name] = _spelled(typing.get_type_hints(getter)["return"])
        elif inspect.isfunction(member) or inspect.ismethod(member):
            members[f"{name}()"] = _signature(member)
    if typing.Protocol in kind.__mro__:  # a stage must have all of these
        members["methods"] = sorted(name for name in members if name.endswith("()"))
    return members


def _signature(function):
    hints, facts, required = typing.get_type_hints(function), set(), []
    for place, (name, param) in enumerate(inspect.signature(function).parameters.items()):
        if name.startswith("_") or name == "self":
            continue
        fact = f"{name} {_spelled(hints[name])}"
        if param.default is param.empty:
            required.append(name)
        else:
            fact += " = a function" if callable(param.default) else f" = {param.default!r}"
        facts.add(fact if param.kind is param.KEYWORD_ONLY else f"{place}. {fact}")
    facts |= {f"returns {_spelled(hints['return'])}"} if "return" in hints else set()
    return facts | {f"requires {' '.join(sorted(required)) or 'nothing'}"}


def _spelled(hint):
    """A type, without the modules that its parts live in."""
    text = hint.__name__ if type(hint) is not type(list[int]) and inspect.isclass(hint) else hint
    return re.sub(r"(?:\w+\.)+(?=\w)", "", str(text))
