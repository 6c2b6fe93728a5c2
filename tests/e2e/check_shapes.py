"""Every shape of pod, on a fragmented node with no topology policy."""

import pytest

from tests.e2e.cluster import until
from tests.e2e.pods import REPORT, STAY, container, init, sidecar

pytestmark = pytest.mark.placement


def test_a_single_container_gets_gpudirect_pairs(free, pods):
    pod = pods.run(container(gpus=2, nics=2))
    free.assert_best(pods.devices(pod), gpus=2, nics=2)


def test_containers_of_one_pod_are_near_each_other(free, pods):
    pod = pods.run(*(container(name, gpus=1) for name in "abc"))
    free.assert_best(set().union(*(pods.devices(pod, name) for name in "abc")), gpus=3)


def test_each_container_has_its_own_pair(free, pods):
    pod = pods.run(container("a", gpus=1, nics=1), container("b", gpus=1, nics=1))
    a, b = pods.devices(pod, "a"), pods.devices(pod, "b")
    free.assert_paired(a, 1)
    free.assert_paired(b, 1)
    free.assert_best(a | b, gpus=2, nics=2)


@pytest.mark.parametrize("order", [1, -1], ids=["gpus first", "nics first"])
def test_nics_in_one_container_follow_the_gpus_in_another(free, pods, order):
    pod = pods.run(*[container("gpus", gpus=2), container("nics", nics=2)][::order])
    free.assert_best(pods.devices(pod, "gpus") | pods.devices(pod, "nics"), gpus=2, nics=2)


def test_a_sidecar_keeps_its_devices_and_is_near_the_app(free, pods):
    pod = pods.run(container(gpus=2, nics=1), before=[sidecar("proxy", nics=1)])
    proxy, app = pods.devices(pod, "proxy"), pods.devices(pod)
    assert free.quality(app).gpudirect_pairs == 1
    free.assert_best(proxy | app, gpus=2, nics=2)


@pytest.mark.parametrize("wants", [{"gpus": 1}, {"nics": 1}, {"gpus": 2}], ids=str)
def test_an_init_container_gets_part_of_the_set_that_the_app_wants(free, pods, wants):
    pod = pods.run(container(gpus=2, nics=2), before=[init("setup", **wants)])
    setup, app = pods.devices(pod, "setup"), pods.devices(pod)
    assert len(setup) == sum(wants.values())
    assert setup < app
    free.assert_best(app, gpus=2, nics=2)


def test_a_restarted_container_keeps_its_devices(free, pods):
    fails_once = f"{REPORT}; mkdir /scratch/ran 2>/dev/null && exit 1; {STAY}"
    mounts = [{"name": "scratch", "mountPath": "/scratch"}]
    pod = pods.run(
        container(gpus=2, nics=2, script=fails_once, volumeMounts=mounts),
        restartPolicy="OnFailure",
        volumes=[{"name": "scratch", "emptyDir": {}}],
    )
    until(lambda: pods.status(pod)["containerStatuses"][0]["restartCount"], "the restart")
    got = pods.devices(pod)
    assert got == pods.devices(pod, previous=True)
    free.assert_best(got, gpus=2, nics=2)
    following = pods.run(container(gpus=2, nics=2))
    free.without(got).assert_best(pods.devices(following), gpus=2, nics=2)


def test_pods_that_arrive_together_each_get_their_pairs(free, pods):
    sizes = 0, 1, 0, 2, 0, 1
    names = pods.submit(*(pods.manifest(container(gpus=n, nics=n)) for n in sizes))
    pods.wait_until_running(*names)
    for name, size in zip(names, sizes, strict=True):
        free.assert_paired(got := pods.devices(name), size)
        free = free.without(got)


def test_a_pod_that_fails_half_way_does_not_mislead_the_next(free, plugin, pods):
    def allocations():
        return plugin.metric("devplugin_call_seconds_count", call="Allocate")

    before = allocations()
    # Bound past the scheduler, which would see that it cannot fit.
    doomed = container("fits", gpus=1), container("too-big", gpus=6)
    assert pods.rejection(*doomed, nodeName=plugin.cluster.node) == "UnexpectedAdmissionError"
    assert allocations() == before + 1

    # Its first call looks like the rejected pod's, and it needs every whole pair that is left.
    pod = pods.run(container("a", gpus=1, nics=1), container("b", gpus=3, nics=3))
    free.assert_paired(a := pods.devices(pod, "a"), 1)
    free.without(a).assert_paired(pods.devices(pod, "b"), 3)


def test_an_annotation_picks_the_strategy(free, pods):
    pod = pods.run(container(gpus=2, nics=2), strategy="first-fit")
    assert pods.devices(pod) == free.choices(gpus=2, nics=2)[0]


@pytest.mark.lab
def test_a_static_pod_gets_its_pairs_by_the_guess(free, plugin, pods, kubelet):
    earlier = pods.run(container(gpus=1, nics=1))  # the guess is the last container's ratio
    free = free.without(pods.devices(earlier))
    with kubelet.static_pod(pods.manifest(container(gpus=2, nics=2))) as pod:
        pods.wait_until_running(pod)
        free.assert_best(pods.devices(pod), gpus=2, nics=2)
        decision = plugin.status().decisions[-1]
        assert "no_pod_spec" in [fallback.cause for fallback in decision.fallbacks]
