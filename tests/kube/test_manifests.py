import msgspec
import pytest

from devplugin.kube.manifests import PodManifest, quantity


@pytest.mark.parametrize(
    ("text", "count"),
    [("8", 8), ("1k", 1000), ("2Ki", 2048), ("2000m", 2), ("1e3", 1000), ("1.5k", 1500),
     ("1E", 10**18), ("500m", 1), ("", 0), ("-1", 0), ("1x", 0), ("1e999999999", 0),
     ("1E3", 1000), ("1e-999999999", 0), ("1e999", 0), pytest.param("9" * 9999, 0, id="long")],
)  # fmt: skip
def test_quantities_read_as_kubernetes_reads_them(text, count):
    assert quantity(text) == count


def test_only_extended_limits_above_zero_are_wants():
    limits = {"cpu": "2", "hugepages-2Mi": "1Gi", "kubernetes.io/x": "1", "a/b": "0", "a/c": "1k"}
    containers = [{"name": "main", "resources": {"limits": limits}}, {"name": "bare"}]
    manifest = {"metadata": {"name": "a"}, "spec": {"containers": containers}}
    spec = msgspec.convert(manifest, PodManifest).to_model()
    assert [container.wants for container in spec.containers] == [{"a/c": 1000}, {}]
