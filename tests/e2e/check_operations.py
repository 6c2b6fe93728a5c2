"""What operators do to a node that is in use."""

import json
import time

import pytest

from tests.e2e.cluster import until
from tests.e2e.pods import container

PAIRS = container(gpus=2, nics=2)


def cordoning(device):
    return json.dumps({"version": 1, "nics": {"include": "rails"}, "health": {"cordon": [device]}})


def unhealthy(status):
    return [device.name for device in status.devices if not device.healthy]


@pytest.fixture
def edit_config(plugin):
    original = plugin.config()
    yield plugin.edit_config
    plugin.edit_config(original)
    until(lambda: not ((s := plugin.status()).config_error or unhealthy(s)), "the first config")
    plugin.wait_until_offered()


@pytest.fixture
def label_node(plugin):
    cluster, key = plugin.cluster, "devplugin/config"
    original = cluster.get("node", cluster.node)["metadata"]["labels"].get(key)

    def label(value, strategy):
        cluster.patch("node", cluster.node, {"metadata": {"labels": {key: value}}})
        until(lambda: plugin.status().resources[0].strategy == strategy, f"the config {value}")

    yield label
    label(original, "topology")


def test_a_config_edit_takes_effect_within_two_seconds(free, plugin, pods, edit_config, capsys):
    edit_config(cordoning("GPU2"))
    stored = time.monotonic()
    until(lambda: plugin.metric("devplugin_device_healthy", name="GPU2") == 0, "the cordon")
    seconds = time.monotonic() - stored
    with capsys.disabled():
        print(f"\nThe ConfigMap edit took effect within {seconds:.2f} s.")
    assert seconds < 2
    free.without({"GPU2"}).assert_best(pods.devices(pods.run(PAIRS)), gpus=2, nics=2)


def test_a_bad_edit_keeps_the_last_good_config(free, plugin, pods, edit_config):
    edit_config(cordoning("GPU7"))
    until(lambda: unhealthy(plugin.status()), "the good edit")
    edit_config("version: 1\nstrategy: topologie\n")
    assert "topologie" in until(lambda: plugin.status().config_error, "the bad edit")
    assert unhealthy(plugin.status()) == ["GPU7"]
    free.without({"GPU7"}).assert_best(pods.devices(pods.run(PAIRS)), gpus=2, nics=2)


def test_a_node_label_picks_another_config(free, pods, label_node):
    label_node("in-order", strategy="first-fit")
    assert pods.devices(pods.run(PAIRS)) == free.choices(gpus=2, nics=2)[0]


def test_the_api_server_accepts_events_about_pods_and_the_node(free, cluster, pods, edit_config):
    def events(about, reason):
        selector = f"--field-selector=involvedObject.name={about},reason={reason}"
        found = cluster.get("events", "--all-namespaces", selector)["items"]
        return {event["metadata"]["uid"]: event["message"] for event in found}

    pod = pods.run(container(gpus=3, nics=3))  # no NUMA node has three whole pairs left
    [message] = until(lambda: events(pod, "PlacementDegraded"), "the pod's Event").values()
    assert "less than an idle node would give" in message

    earlier = events(cluster.node, "DeviceUnhealthy").items()
    edit_config(cordoning("mlx5_0"))
    until(
        lambda: any(
            "mlx5_0" in m for _, m in events(cluster.node, "DeviceUnhealthy").items() - earlier
        ),
        "the node's Event",
    )


@pytest.mark.lab
def test_pods_outlive_a_kubelet_restart_and_new_ones_are_placed(free, pods, kubelet):
    running = pods.run(PAIRS)
    held = pods.devices(running)
    kubelet.restart()
    free.without(held).assert_best(pods.devices(pods.run(PAIRS)), gpus=2, nics=2)
    pods.assert_undisturbed(running)


def test_no_pod_fails_during_an_upgrade(free, plugin, pods):
    pair = container(gpus=1, nics=1)
    running = pods.run(pair)
    free = free.without(pods.devices(running))

    def arrive():
        names = pods.submit(*(pods.manifest(pair) for _ in range(3)))
        pods.wait_until_running(*names)
        given = [pods.devices(name) for name in names]
        for devices in given:
            free.assert_paired(devices, 1)
        free.assert_paired(set().union(*given), 3)
        pods.delete(*names)

    def replaced():
        arrive()
        return plugin.sole_pod() not in (None, old)

    # A kubelet restart leaves it unready for a moment, and an unready pod is stopped at once.
    old = until(plugin.sole_pod, "the plugin to be ready")
    plugin.upgrade({"podAnnotations": {"replaces": old}})
    until(replaced, "the old plugin to be replaced")
    arrive()
    pods.assert_undisturbed(running)
    assert f"{plugin.cluster.namespace}/{running}" in [d.pod for d in plugin.status().decisions]
    assert plugin.pod["status"]["containerStatuses"][0]["restartCount"] == 0
