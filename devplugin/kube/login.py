"""Runs a kubeconfig's `exec` program, and reads the credential that it prints.

No error quotes the program's arguments, environment or output: each may hold a secret.
"""

import asyncio
import base64
import contextlib
import os
from asyncio.subprocess import DEVNULL, PIPE
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import msgspec

from devplugin.kube.api import ApiError
from devplugin.kube.kubeconfig import Cluster, Program
from devplugin.model.errors import decode_json, printable, unknown

_GROUP = "client.authentication.k8s.io"
# kubectl has dropped v1alpha1, but a kubeconfig that `serve` once took must go on working.
_VERSIONS = [f"{_GROUP}/{version}" for version in ("v1", "v1beta1", "v1alpha1")]
_REAP_SECONDS = 2


class Credential(msgspec.Struct, rename="camel"):
    """An ExecCredential's status: a token, a client certificate and its key in PEM, or both."""

    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: Annotated[datetime, msgspec.Meta(tz=True)] | None = None

    def __post_init__(self) -> None:
        if bool(self.client_certificate_data) != bool(self.client_key_data):
            raise ValueError("a client certificate and its key must come together")
        if not (self.token or self.client_key_data):
            raise ValueError("it has neither a token nor a client certificate")
        if self.token and not self.token.isprintable():
            raise ValueError("the token has a line break or a control character")

    @property
    def expired(self) -> bool:
        return bool(self.expiration_timestamp and self.expiration_timestamp < datetime.now(UTC))


class _Answer(msgspec.Struct, rename="camel"):
    api_version: str
    status: Credential


class Login:
    """A credential program, set up for one cluster. Raises ValueError if it can never be run."""

    def __init__(self, program: Program, cluster: Cluster) -> None:
        if program.api_version not in _VERSIONS:
            raise ValueError(unknown("exec apiVersion", program.api_version, _VERSIONS))
        self._program = program
        self._interactive = program.interactive_mode != "Never" and os.isatty(0)
        spec: dict[str, object] = {"interactive": self._interactive}
        if program.provide_cluster_info:
            spec["cluster"] = _cluster_info(cluster)
        info = {"apiVersion": program.api_version, "kind": "ExecCredential", "spec": spec}
        self._env = {variable.name: variable.value or "" for variable in program.env}
        self._env["KUBERNETES_EXEC_INFO"] = msgspec.json.encode(info).decode()

    async def run(self) -> Credential:
        """Returns a new credential, or raises ApiError. A person may take any time to log in."""
        try:
            answer = decode_json(await self._output(), _Answer)
        except msgspec.DecodeError as error:
            raise self.error(f"printed no usable ExecCredential: {error}") from None
        if answer.api_version != self._program.api_version:
            raise self.error(
                f"did not answer in {self._program.api_version}; "
                "set the kubeconfig's exec apiVersion to the one that it prints"
            )
        return answer.status

    def error(self, what: str) -> ApiError:
        """The error that says `what` the program did wrong."""
        return ApiError(printable(f"the credential program {self._program.command} {what}"))

    async def _output(self) -> bytes:
        program = self._program
        if program.interactive_mode == "Always" and not self._interactive:
            raise self.error("has interactiveMode Always; run this from a terminal")
        try:
            # It keeps our stderr, where it asks a person to log in or says why it failed.
            process = await asyncio.create_subprocess_exec(
                program.command,
                *program.args,
                env=os.environ | self._env,
                stdin=None if self._interactive else DEVNULL,
                stdout=PIPE,
            )
        except FileNotFoundError:
            hint = " ".join(program.install_hint.split()) or "install it, or mend the kubeconfig"
            raise self.error(f"was not found; {hint}") from None
        except OSError as error:
            raise self.error(f"cannot be run: {error.strerror}") from None
        try:
            output, _ = await process.communicate()
        except asyncio.CancelledError:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            with contextlib.suppress(TimeoutError):  # a child of its own may hold the pipe
                await asyncio.wait_for(process.wait(), _REAP_SECONDS)
            raise
        if process.returncode:
            raise self.error(f"ended with status {process.returncode}")
        return output


def _cluster_info(cluster: Cluster) -> dict[str, object]:
    """What a program with `provideClusterInfo` is told. Unset fields are left out."""
    authority = cluster.certificate_authority_data
    if cluster.certificate_authority:
        authority = base64.b64encode(Path(cluster.certificate_authority).read_bytes()).decode()
    extensions = {entry.name: entry.extension for entry in cluster.extensions}
    info = {
        "server": cluster.server,
        "tls-server-name": cluster.tls_server_name,
        "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
        "certificate-authority-data": authority,
        "proxy-url": cluster.proxy_url,
        "disable-compression": cluster.disable_compression,
        "config": extensions.get(f"{_GROUP}/exec"),
    }
    return {key: value for key, value in info.items() if value}
