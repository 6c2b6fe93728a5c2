import subprocess
import sys

import pytest

from devplugin.kube import connect
from devplugin.model import InputError
from devplugin.tools.simulator import ApiServer
from tests.support.plugin import in_loop, watching

CONTEXT = "current-context: c\ncontexts: [{name: c, context: {cluster: c}}]\n"
PROXY = CONTEXT + "clusters: [{name: c, cluster: {server: 'https://a.invalid', proxy-url: '%s'}}]"
USER = """
current-context: c
contexts: [{name: c, context: {cluster: c, user: u}}]
clusters: [{name: c, cluster: {server: "https://a.invalid"}}]
users: [{name: u, user: {%s}}]
"""


def test_without_credentials_nothing_is_looked_for_or_loaded(tmp_path):
    (tmp_path / ".kube").mkdir()
    (config := tmp_path / ".kube" / "config").write_text("{")
    code = "import sys, devplugin.kube as c; print(c.connect(None, 'n'), 'urllib3' in sys.modules)"
    env = {"HOME": str(tmp_path), "KUBECONFIG": str(config)}
    assert subprocess.check_output([sys.executable, "-c", code], env=env) == b"None False\n"


def test_a_service_account_is_used_in_a_cluster(tmp_path, monkeypatch):
    monkeypatch.setattr("devplugin.kube.credentials.SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "api.invalid")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "443")
    assert connect(None, "n") is None
    (tmp_path / "token").write_text("t")
    with pytest.raises(InputError, match="--node-name"):
        connect(None, None)
    with pytest.raises(InputError, match=r"ca\.crt.*service account"):
        connect(None, "n")
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST")
    assert connect(None, "n") is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("", "no current-context"),
        ("[a]", "not a mapping"),
        ("a: b\ntoken: secret: x", "line 2 is not valid YAML"),
        (CONTEXT, "unknown cluster 'c'; valid: none"),
        (CONTEXT + "clusters: [{name: d}]", "unknown cluster 'c'.*valid: d"),
        (CONTEXT + "clusters: [{name: c}, {name: c, cluster: {a: b}}]", "defined twice"),
        ("token: !!int secret", "it is not valid YAML"),
        (USER % "token: [secret]", r"user 'u'.*\$.token"),
        (USER % "client-certificate-data: secret", "no client-key"),
        (USER % "client-certificate: gone.crt, client-key: k", "No such file.*/gone.crt"),
        (USER % "exec: {apiVersion: v2, command: c}", "valid: client.authentication.k8s.io/v1,"),
        (PROXY % "ftp://me:secret@127.0.0.1", "proxy-url is not"),
        (PROXY % "http://me:secret/@127.0.0.1", "proxy-url is not"),
        (PROXY % "http://127.0.0.1:99999", "proxy-url is not"),
        (CONTEXT + "clusters: [{name: c, cluster: {}}]", "has no https://"),
        ("- " * 2000, "it is not valid YAML"),
        ("#" * (2 << 20), "larger than"),
    ],
    ids=range(18),
)
def test_a_bad_kubeconfig_is_named_with_its_cause(tmp_path, text, cause):
    path = tmp_path / "kubeconfig"
    if text is not None:
        path.write_text(text)
    with pytest.raises(InputError, match=cause) as raised:
        connect(path, "n")
    assert str(raised.value).startswith(str(path)) and "secret" not in str(raised.value)


@in_loop
async def test_proxy_variables_are_ignored(tmp_path, monkeypatch):
    for name in "http_proxy", "all_proxy":
        monkeypatch.setenv(name, "no-such-scheme://proxy.invalid")
    monkeypatch.setenv("no_proxy", "")
    async with ApiServer(tmp_path / "kubeconfig") as server, watching(server):
        assert server.requests == ["list", "watch"]
