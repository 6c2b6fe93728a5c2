"""The manifests that users apply by hand, in a server-side dry run."""

import pytest

from tests.e2e.plugin import DEPLOY


@pytest.mark.parametrize("path", ["devplugin.yaml", "examples"])
def test_the_api_server_accepts(cluster, path):
    dry_run = "apply", "--dry-run=server", "--validate=strict", "--filename", DEPLOY / path
    assert "(server dry run)" in cluster.kubectl(*dry_run, namespaced=False)
