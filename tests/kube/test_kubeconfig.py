"""Credentials as kubectl finds and uses them, against a TLS server and proxies on loopback."""

import asyncio
import base64
import contextlib
import json
import os
import pty
import shutil
import ssl
import subprocess
import sys
from pathlib import Path

import pytest
import trustme
import yaml

from devplugin.kube import ApiError, connect, connect_as_user
from devplugin.model import InputError
from tests.support.plugin import eventually, in_loop, running

V1 = "client.authentication.k8s.io/v1"
# Notes what it is told, and prints the answer that is numbered as this run is.
PROGRAM = """#!/bin/sh
printf '%s\\n' "$KUBERNETES_EXEC_INFO" >>"$NOTES/runs"
echo "please log in, $1" >&2
sed -n "$(wc -l <"$NOTES/runs")p" "$NOTES/answers"
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Keeps every test away from the credentials of whoever runs it."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setattr("devplugin.kube.credentials.SERVICE_ACCOUNT", tmp_path / "account")


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """A folder of certificates and their keys. Each certificate is followed by its own CA's."""
    folder = tmp_path_factory.mktemp("keys")
    for name in "server", "ann", "bob":
        issuer = trustme.CA()
        issued = issuer.issue_cert("127.0.0.1", "api.invalid", common_name=name)
        issued.private_key_pem.write_to_path(folder / f"{name}.key")
        chain = issued.cert_chain_pems[0].bytes() + issuer.cert_pem.bytes()
        (folder / f"{name}.crt").write_bytes(chain)
    return folder


def server_tls(keys):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(keys / "server.crt", keys / "server.key")
    tls.verify_mode = ssl.CERT_OPTIONAL
    for name in "ann", "bob":
        tls.load_verify_locations(keys / f"{name}.crt")
    return tls


@contextlib.asynccontextmanager
async def listening(converse, tls=None):
    """Serves on a free port, which it yields."""

    async def accept(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            await converse(reader, writer)

    async with await asyncio.start_server(accept, "127.0.0.1", 0, ssl=tls) as server:
        yield server.sockets[0].getsockname()[1]


@contextlib.asynccontextmanager
async def cluster_of(keys, refused=()):
    """Yields the entry of a cluster that answers with the caller's token or certificate name."""

    async def converse(reader, writer):
        while head := (await reader.readuntil(b"\r\n\r\n")).decode():
            certificate = writer.get_extra_info("peercert")
            who = head.partition("Bearer ")[2].partition("\r")[0]
            who = who or (certificate["subject"][-1][0][1] if certificate else "nobody")
            code = 401 if who in refused else 200
            writer.write(f"HTTP/1.1 {code} X\r\nContent-Length: {len(who)}\r\n\r\n{who}".encode())

    async with listening(converse, keys and server_tls(keys)) as port:
        if keys:
            authority = str(keys / "server.crt")
            yield {"server": f"https://127.0.0.1:{port}", "certificate-authority": authority}
        else:
            yield {"server": f"http://127.0.0.1:{port}"}


def write(path, current=None, **sections):
    """Writes a kubeconfig. Each section is a mapping from names to entries."""
    document = {"current-context": current}
    for section, entries in sections.items():
        document[section] = [{"name": name, section[:-1]: body} for name, body in entries.items()]
    path.parent.mkdir(exist_ok=True)
    path.write_text(yaml.safe_dump(document))
    return path


def write_one(path, cluster, user):
    contexts = {"main": {"cluster": "c", "user": "u"}}
    return write(path, "main", contexts=contexts, clusters={"c": cluster}, users={"u": user})


def with_program(folder, cluster, *statuses, script=PROGRAM, **fields):
    """Writes a kubeconfig whose program gives each of `statuses` in turn."""
    program = {
        "apiVersion": V1,
        "command": "./login",
        "args": ["stranger"],
        "env": [{"name": "NOTES", "value": str(folder)}],
        "interactiveMode": "Never",
        **fields,
    }
    answer = {"apiVersion": program["apiVersion"], "kind": "ExecCredential"}
    lines = (json.dumps({**answer, "status": status}) + "\n" for status in statuses)
    (folder / "answers").write_text("".join(lines))
    (folder / "login").write_text(script)
    (folder / "login").chmod(0o700)
    return write_one(folder / "config", cluster, {"exec": program})


def runs(folder):
    return [json.loads(line) for line in (folder / "runs").read_text().splitlines()]


def certificate(keys, name):
    return {
        "clientCertificateData": (keys / f"{name}.crt").read_text(),
        "clientKeyData": (keys / f"{name}.key").read_text(),
    }


async def ask(api):
    return (await api.get("/", {}, 10)).decode()


async def who(api):
    try:
        return await ask(api)
    finally:
        await api.close()


@in_loop
async def test_the_flag_beats_the_variable_then_home_then_the_pod(tmp_path, keys, monkeypatch):
    with pytest.raises(InputError, match=r"\.kube/config.*give --kubeconfig"):
        connect_as_user(None, None)
    async with cluster_of(keys) as cluster:
        (account := tmp_path / "account").mkdir()
        shutil.copy(keys / "server.crt", account / "ca.crt")
        (account / "token").write_text("pod")
        (account / "namespace").write_text("default")
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", cluster["server"].rpartition(":")[2])
        assert await who(connect_as_user(None, None)) == "pod"
        with pytest.raises(InputError, match="no kubeconfig with the context 'main'"):
            connect_as_user(None, "main")

        write_one(tmp_path / ".kube" / "config", cluster, {"token": "home"})
        assert await who(connect_as_user(None, None)) == "home"
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "listed"))
        assert await who(connect_as_user(None, None)) == "pod"
        write_one(tmp_path / "listed", cluster, {"token": "listed"})
        assert await who(connect_as_user(None, None)) == "listed"
        assert await who(connect(None, "n")) == "pod"

        with pytest.raises(InputError, match="No such file"):
            connect_as_user(tmp_path / "given", None)
        given = write_one(tmp_path / "given", cluster, {"token": "given"})
        assert await who(connect_as_user(given, None)) == "given"


@in_loop
async def test_listed_files_merge_and_keep_their_own_folders(tmp_path, keys, monkeypatch):
    contexts = {name: {"cluster": "c", "user": name} for name in ("one", "two")}
    async with cluster_of(keys) as cluster:
        write(tmp_path / "a" / "config", users={"one": {"tokenFile": "token"}})
        clusters = {"c": {**cluster, "certificate-authority": "ca.crt"}}
        write(tmp_path / "b" / "config", "one", clusters=clusters, contexts=contexts)
        users = {
            "one": {"token": "late"},
            "two": {"client-certificate": "bob.crt", "client-key": "bob.key"},
        }
        write(tmp_path / "c" / "config", "two", clusters={"c": {}}, users=users)
        (tmp_path / "a" / "token").write_text("early\n")
        (tmp_path / "empty").touch()
        shutil.copy(keys / "server.crt", tmp_path / "b" / "ca.crt")
        shutil.copytree(keys, tmp_path / "c", dirs_exist_ok=True)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("KUBECONFIG", ":gone:empty:a/config::b/config:c/config")
        assert await who(connect_as_user(None, None)) == "early"
        assert await who(connect_as_user(None, "two")) == "bob"
    with pytest.raises(InputError, match=r"unknown context 'tow'.*valid: one, two"):
        connect_as_user(None, "tow")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(yaml.safe_load(text), indent="\t").encode("utf-16"),
        lambda text: f"{text}---\n".encode(),
        lambda text: text.replace("users:", "users:\n- 7\n- {name: x, user: 2024-13-45}").encode(),
        lambda text: text.replace("clusters:", "clusters:\n- {}\n- {name: x}").encode(),
        lambda text: text.replace("token:", "tokenFile: ''\n    exec: null\n    token:").encode(),
    ],
    ids=range(7),
)
@in_loop
async def test_an_untidy_kubeconfig_reads_like_a_clean_one(tmp_path, keys, monkeypatch, save):
    (nulls := tmp_path / "nulls").write_text("clusters: null\nusers: null\ncontexts: null\n")
    async with cluster_of(keys) as cluster:
        path = write_one(tmp_path / "config", cluster, {"token": "t"})
        path.write_bytes(save(path.read_text()))
        monkeypatch.setenv("KUBECONFIG", f"{nulls}:{path}")
        assert await who(connect_as_user(None, None)) == "t"


def test_an_auth_provider_is_refused_with_what_replaces_it(tmp_path):
    user = {"auth-provider": {"name": "oidc"}}
    path = write_one(tmp_path / "config", {"server": "https://api.invalid"}, user)
    with pytest.raises(InputError, match="use an exec program"):
        connect_as_user(path, None)


@in_loop
async def test_a_token_that_cannot_be_sent_is_not_quoted(tmp_path, keys):
    async with cluster_of(keys) as cluster:
        path = write_one(tmp_path / "config", cluster, {"token": "secret\n"})
        with pytest.raises(ApiError, match="the token has") as raised:
            await who(connect_as_user(path, None))
    assert "secret" not in str(raised.value)


@in_loop
async def test_the_server_is_checked_under_its_tls_server_name(tmp_path, keys):
    async with cluster_of(keys) as cluster:
        path = write_one(tmp_path / "config", {**cluster, "tls-server-name": "api.invalid"}, {})
        assert await who(connect_as_user(path, None)) == "nobody"
        write_one(path, {**cluster, "tls-server-name": "other.invalid"}, {})
        with pytest.raises(ApiError, match="mismatch"):
            await who(connect_as_user(path, None))


@pytest.mark.parametrize("version", [V1, f"{V1}beta1"])
@in_loop
async def test_a_program_runs_once_for_all_requests_and_is_heard(tmp_path, keys, capfd, version):
    async with cluster_of(keys) as cluster:
        api = connect(with_program(tmp_path, cluster, {"token": "t"}, apiVersion=version), "n")
        assert await asyncio.gather(ask(api), ask(api)) == ["t", "t"]
        assert await who(api) == "t"
    spec = {"interactive": False}
    assert runs(tmp_path) == [{"apiVersion": version, "kind": "ExecCredential", "spec": spec}]
    assert "please log in, stranger" in capfd.readouterr().err


@in_loop
async def test_a_program_on_the_path_is_told_of_the_cluster(tmp_path, keys, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    extensions = [{"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a"}}]
    async with cluster_of(keys) as cluster:
        cluster["extensions"] = extensions
        fields = {"command": "on-path", "provideClusterInfo": True}
        path = with_program(tmp_path, cluster, {"token": "t"}, **fields)
        (tmp_path / "bin").mkdir()
        (tmp_path / "login").rename(tmp_path / "bin" / "on-path")
        assert await who(connect_as_user(path, None)) == "t"
    assert runs(tmp_path)[0]["spec"]["cluster"] == {
        "server": cluster["server"],
        "certificate-authority-data": base64.b64encode((keys / "server.crt").read_bytes()).decode(),
        "config": {"audience": "a"},
    }


@in_loop
async def test_a_program_runs_again_after_a_401_or_an_expiry(tmp_path, keys):
    expired = {"token": "brief", "expirationTimestamp": "2001-01-01T00:00:00Z"}
    statuses = expired, {"token": "t"}, certificate(keys, "ann"), certificate(keys, "bob")
    refused = set()
    async with cluster_of(keys, refused) as cluster:
        path = with_program(tmp_path, cluster, *statuses, statuses[-1])
        api = connect_as_user(path, None)
        assert await ask(api) == "brief"
        for name in "t", "ann", "bob":
            assert [await ask(api), await ask(api)] == [name, name]
            refused.add(name)
        with pytest.raises(ApiError, match="status 401"):
            await who(api)
    assert len(runs(tmp_path)) == 5


@in_loop
async def test_a_written_credential_comes_before_the_program(tmp_path, keys, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "/proc")  # as on a read-only root
    user = {
        "client-certificate": str(keys / "ann.crt"),
        "client-key": str(keys / "ann.key"),
        "exec": {"apiVersion": V1, "command": "./gone", "env": None},
    }
    async with cluster_of(keys) as cluster:
        assert await who(connect(write_one(tmp_path / "config", cluster, user), "n")) == "ann"


@in_loop
async def test_a_program_may_ask_at_the_terminal(tmp_path, keys):
    script = PROGRAM.replace("sed -n", 'read -r typed; sed -n -e "s/TYPED/$typed/" -e')
    code = (
        "import asyncio, sys, pathlib, devplugin.kube as kube\n"
        "api = kube.connect_as_user(pathlib.Path(sys.argv[1]), None)\n"
        "print(asyncio.run(api.get('/', {}, 10)).decode())"
    )
    async with cluster_of(keys) as cluster:
        fields = {"script": script, "interactiveMode": "IfAvailable"}
        path = with_program(tmp_path, cluster, {"token": "TYPED"}, **fields)
        keyboard, terminal = pty.openpty()
        try:
            os.write(keyboard, b"123456\n")
            command = [sys.executable, "-c", code, path]
            output = await asyncio.to_thread(subprocess.check_output, command, stdin=terminal)
        finally:
            os.close(keyboard)
            os.close(terminal)
    assert output == b"123456\n" and runs(tmp_path)[0]["spec"] == {"interactive": True}


@pytest.mark.parametrize(
    ("status", "fields", "cause"),
    [
        ({}, {"command": "./gone", "installHint": "Get it\nhere."}, "not found; Get it here."),
        ({}, {"command": "./answers"}, "cannot be run: Permission denied"),
        ({}, {"script": "#!/bin/sh\necho secret; exit 3"}, "ended with status 3"),
        ({}, {"script": "#!/bin/sh\necho secret"}, "no usable ExecCredential"),
        ({}, {"interactiveMode": "Always"}, "from a terminal"),
        ({}, {}, "neither a token nor"),
        ({"token": "secret\n"}, {}, "line break"),
        ({"clientKeyData": "secret"}, {}, "come together"),
        ({"clientKeyData": "secret", "clientCertificateData": "secret"}, {}, "no PEM pair"),
        ({"token": "secret"}, {"script": PROGRAM.rstrip() + "| sed s/v1/v2/"}, "did not answer in"),
    ],
    ids=range(10),
)
@in_loop
async def test_a_programs_failure_is_told_without_secrets(
    tmp_path, keys, monkeypatch, status, fields, cause
):
    monkeypatch.setattr("os.isatty", lambda _: False)  # as it is, except under `pytest -s`
    async with cluster_of(keys) as cluster:
        path = with_program(tmp_path, cluster, status, args=["secret"], **fields)
        with pytest.raises(ApiError, match=f"^the credential program /.* .*{cause}") as raised:
            await who(connect_as_user(path, None))
    assert "secret" not in str(raised.value).replace(str(tmp_path), "")


@in_loop
async def test_a_cancelled_request_ends_its_program(tmp_path, keys):
    script = '#!/bin/sh\necho $$ >"$NOTES/new"; mv "$NOTES/new" "$NOTES/pid"; exec sleep 30'
    async with cluster_of(keys) as cluster:
        api = connect(with_program(tmp_path, cluster, script=script), "n")
        async with running(who(api)):
            await eventually((tmp_path / "pid").exists)
    assert not Path("/proc", (tmp_path / "pid").read_text().strip()).exists()  # noqa: ASYNC240


async def http_greeting(reader, writer):
    """Takes a CONNECT, and returns its target and its login."""
    head = (await reader.readuntil(b"\r\n\r\n")).decode()
    writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
    return head.split()[1], base64.b64decode(head.partition("Basic ")[2].split()[0]).decode()


async def socks_greeting(reader, writer):
    """Takes a SOCKS5 request for a host name, and returns its target and its login."""

    async def counted(skip):
        return (await reader.readexactly((await reader.readexactly(skip + 1))[-1])).decode()

    await counted(1)
    writer.write(b"\5\2")
    login = f"{await counted(1)}:{await counted(0)}"
    writer.write(b"\1\0")
    target = f"{await counted(4)}:{int.from_bytes(await reader.readexactly(2))}"
    writer.write(b"\5\0\0\1" + bytes(6))
    return target, login


async def relay(reader, writer):
    with contextlib.closing(writer):
        while data := await reader.read(1 << 16):
            writer.write(data)


@pytest.mark.parametrize("scheme", ["http", "https", "socks5"])
@in_loop
async def test_a_cluster_is_reached_through_its_proxy(tmp_path, keys, scheme):
    greet, asked = socks_greeting if scheme == "socks5" else http_greeting, []

    async def converse(reader, writer):
        asked.append(await greet(reader, writer))
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", server_port)
        await asyncio.gather(relay(reader, far_writer), relay(far_reader, writer))

    tls = server_tls(keys) if scheme == "https" else None
    async with cluster_of(keys) as cluster, listening(converse, tls) as port:
        server_port = int(cluster["server"].rpartition(":")[2])
        cluster["server"] = f"https://localhost:{server_port}"
        cluster["tls-server-name"] = "api.invalid"
        cluster["proxy-url"] = f"{scheme}://me:p%40ss@127.0.0.1:{port}"
        path = with_program(tmp_path, cluster, certificate(keys, "ann"))
        assert await who(connect(path, "n")) == "ann"
    assert asked == [(f"localhost:{server_port}", "me:p@ss")]


@in_loop
async def test_a_proxy_that_hangs_up_is_named_without_its_password(tmp_path, keys):
    async with cluster_of(keys) as cluster, listening(lambda reader, _: reader.read(9)) as port:
        cluster["proxy-url"] = f"socks5://me:secret@127.0.0.1:{port}"
        with pytest.raises(ApiError, match=f"the proxy socks5://127.0.0.1:{port}: "):
            await who(connect(write_one(tmp_path / "config", cluster, {}), "n"))
