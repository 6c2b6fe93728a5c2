"""Reads kubeconfig files, merges them by kubectl's rules, and picks a context's cluster and user.

Only the entries that the context names are checked, since a person's file gathers dead ones.
No error quotes a value that could be a secret.
"""

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, TypeVar
from urllib.parse import urlsplit

import msgspec
import yaml

from devplugin.model import InputError
from devplugin.model.errors import printable, unknown

CURE = "give a kubeconfig that works with kubectl"
_MAX_BYTES = 1 << 20
_PATH_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
T = TypeVar("T")


class Extension(msgspec.Struct):
    name: str = ""
    extension: Any = None


class Context(msgspec.Struct):
    cluster: str
    user: str | None = None
    namespace: str | None = None


class Cluster(msgspec.Struct, rename="kebab"):
    """Where an API server is, and how to know it."""

    server: str = ""
    certificate_authority: str | None = None
    certificate_authority_data: str | None = None
    insecure_skip_tls_verify: bool = False
    proxy_url: str | None = None
    tls_server_name: str | None = None
    disable_compression: bool = False
    extensions: tuple[Extension, ...] = ()

    def __post_init__(self) -> None:
        url = urlsplit(self.server)
        if url.scheme not in ("https", "http") or not url.hostname or url.port == 0:
            raise ValueError("it has no https:// or http:// server")


class Variable(msgspec.Struct):
    name: str
    value: str | None = None


class Program(msgspec.Struct, rename="camel"):
    """A user's `exec`: the program that prints its credentials."""

    api_version: str
    command: str
    args: tuple[str, ...] = ()
    env: tuple[Variable, ...] = ()
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: Literal["Never", "IfAvailable", "Always"] = "IfAvailable"


class User(msgspec.Struct, rename="kebab"):
    """A user's credentials, or the program that prints them."""

    token: str | None = None
    token_file: str | None = msgspec.field(name="tokenFile", default=None)
    username: str | None = None
    password: str | None = None
    client_certificate: str | None = None
    client_certificate_data: str | None = None
    client_key: str | None = None
    client_key_data: str | None = None
    exec: Program | None = None
    auth_provider: dict[str, Any] | None = None

    @property
    def has_certificate(self) -> bool:
        return bool(self.client_certificate or self.client_certificate_data)

    def __post_init__(self) -> None:
        if self.has_certificate and not (self.client_key or self.client_key_data):
            raise ValueError("it has a client certificate and no client-key")


class Kubeconfig:
    """The merged contents of some files. The first file to set a name or the context wins."""

    def __init__(self, paths: Iterable[Path], *, skip_missing: bool = False) -> None:
        self._documents: dict[Path, dict[str, Any]] = {}
        for path in paths:
            try:
                self._documents[path] = _read(path)
            except OSError as error:
                if not (skip_missing and isinstance(error, FileNotFoundError)):
                    raise InputError(f"{path}: {error.strerror}; {CURE}") from None
            except ValueError as error:
                raise InputError(f"{path}: {error}; {CURE}") from None
        self.files = os.pathsep.join(map(str, self._documents))
        """The files that were read, for messages. Empty if there were none."""
        currents = (document.get("current-context") for document in self._documents.values())
        self.current_context = str(next(filter(None, currents), ""))

    def pick(self, context: str | None = None) -> tuple[Cluster, User]:
        """Returns the cluster and user of `context`, or of the current one. Raises InputError."""
        name = context or self.current_context
        if not name:
            names = printable(", ".join(sorted(self._entries("context")))) or "none"
            raise InputError(
                f"{self.files}: no current-context is set; "
                f"set one with `kubectl config use-context` (valid: {names})"
            )
        chosen = self._get("context", name, Context)
        cluster = self._get("cluster", chosen.cluster, Cluster)
        return cluster, self._get("user", chosen.user, User) if chosen.user else User()

    def namespace(self, context: str | None = None) -> str | None:
        """The namespace of `context`, or of the current one, if it has any."""
        return self._get("context", context or self.current_context, Context).namespace

    def _entries(self, kind: str) -> dict[str, list[tuple[Path, object]]]:
        """Every definition of each name of a `kind`, with its file, in the files' order."""
        found: dict[str, list[tuple[Path, object]]] = {}
        for path, document in self._documents.items():
            entries = document.get(f"{kind}s")
            for entry in entries if isinstance(entries, list) else ():
                if isinstance(entry, dict) and isinstance(entry.get("name"), str):
                    found.setdefault(entry["name"], []).append((path, entry.get(kind)))
        return found

    def _get(self, kind: str, name: str, shape: type[T]) -> T:
        entries = self._entries(kind)
        if name not in entries:
            raise InputError(f"{self.files}: {unknown(kind, name, entries)}")
        (path, body), *later = entries[name]
        try:
            if any(other_path == path and other != body for other_path, other in later):
                raise ValueError("it is defined twice")
            # Escapes can spell half a character, and aliases a loop. Neither could be sent.
            json.dumps(body, ensure_ascii=False, skipkeys=True, default=str).encode()
            return msgspec.convert(_settled(body or {}, path.absolute().parent), shape)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}: {kind} {name!r}: {error}; {CURE}") from None


def _settled(body: object, folder: Path) -> object:
    """Returns an entry without its blank fields, and with its paths made absolute from `folder`."""
    if not isinstance(body, dict):
        return body
    fields = {key: value for key, value in body.items() if value not in (None, "")}
    for key, value in fields.items():
        if key == "exec":
            fields[key] = _settled(value, folder)
        elif isinstance(value, str) and (key in _PATH_KEYS or (key == "command" and "/" in value)):
            fields[key] = str(folder / value)
    return fields


class _Loader(yaml.SafeLoader):
    """Leaves what looks like a date as text, as kubectl does."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _read(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ValueError("it is larger than 1 MiB")
    document = _parse(data)
    if not isinstance(document, dict | None):
        raise ValueError("it is not a mapping with clusters and contexts")
    return document or {}


def _parse(data: bytes) -> object:
    """Parses JSON or YAML. Both libraries take the encoding from the byte-order mark."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(data)  # YAML refuses JSON that is indented with tabs
    try:
        return next(yaml.load_all(data, _Loader), None)  # kubectl too reads one document
    except (yaml.YAMLError, RecursionError, LookupError, ValueError) as error:
        # The parser's own message quotes the line, which may hold a token.
        mark = getattr(error, "problem_mark", None)
        raise ValueError(f"{f'line {mark.line + 1}' if mark else 'it'} is not valid YAML") from None
