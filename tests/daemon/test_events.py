"""What `kubectl describe` shows of a placement, and of a refused config."""

import pytest

from devplugin.kube import Events, connect
from devplugin.model import InputError, Role
from devplugin.tools.simulator import ApiServer
from tests.support.daemon import bench, node
from tests.support.plugin import NIC, container, eventually, in_loop, pod, running

RAILS = {"nics": {"include": "rails"}}


@in_loop
async def test_one_normal_event_names_each_containers_devices_and_their_quality():
    first, main = container("first", Role.INIT, gpus=1), container(gpus=2, nics=2)
    async with node(config=RAILS) as n:
        await n.kubelet.admit(pod("job", first, main, container("logs")))
        assert (await n.event("DevicesPlaced", "job"))["message"] == (
            "Container first got GPU0, by topology: as good as on an idle node. "
            "Container main got GPU0 GPU1 mlx5_0 mlx5_1, by topology: "
            "NVLink pairs 1/1, GPUDirect pairs 2/2, NUMA nodes 1, as good as on an idle node."
        )
        await n.admit(nics=1, name="next")
        assert "first" not in (await n.event("DevicesPlaced", "next"))["message"]
        assert n.events("Normal") == [("DevicesPlaced", "job"), ("DevicesPlaced", "next")]
        assert not n.events("Warning")


@pytest.mark.parametrize(
    ("annotations", "reason", "text"),
    [
        ({"strategy": "sprad"}, "UnknownStrategy", "did you mean 'spread'?"),
        ({"require": "nvlink, same-numa"}, "RequirementUnmet", "devplugin/require: same-numa."),
        ({"rails": "0-x"}, "UnknownRails", "'0-x' is not a number or range of rails"),
        ({"rails": "2-8"}, "UnknownRails", "the node has only rails 0-7"),
        ({"require": "rails", "rails": "0-4"}, "RequirementUnmet", "devplugin/require: rails."),
        ({"require": "rails"}, "RequirementUnmet", "needs devplugin/rails"),
        ({"require": "nvlnk"}, "RequirementUnmet", "did you mean 'nvlink'?"),
    ],
)
@in_loop
async def test_an_annotation_that_is_not_honoured_is_one_warning(annotations, reason, text):
    async with node(config=RAILS) as n:
        await n.admit(gpus=2, nics=2, require="gpudirect same-numa")
        halves = container("a", gpus=3, nics=3), container("b", gpus=2, nics=2)
        await n.kubelet.admit(pod("job", *halves, **annotations))
        event = await n.event(reason, "job")
        assert (text in event["message"], event["count"]) == (True, 1)
        assert [each for each in n.events() if each[0] != "PlacementDegraded"] == [(reason, "job")]


@in_loop
async def test_a_refused_edit_is_an_event_on_the_node():
    async with node() as n:
        n.configure("strategy: sprad")
        message = (await n.event("ConfigRefused", "simulated"))["message"]
        assert message.startswith("Keeping the last good config") and "'sprad'" in message


@in_loop
async def test_a_config_that_stops_each_start_is_one_event_with_a_count():
    async with bench("gb200", "strategy: sprad") as n:
        for _ in range(3):
            with pytest.raises(InputError):
                async with n.serving() as task:
                    await task
        [event] = n.api.posted_events
        assert (event["reason"], event["count"]) == ("ConfigRefused", 3)


@in_loop
async def test_repeats_are_counted_whether_or_not_the_first_has_been_posted(tmp_path):
    async with ApiServer(tmp_path / "kubeconfig") as server:
        events = Events(api := connect(server.kubeconfig, server.node_name))
        for message in "a", "b", "a":
            events.about_node("Reason", message, warning=True)
        async with running(events.run()):
            await eventually(lambda: len(server.posted_events) == 2)
            events.about_node("Reason", "a", warning=True)
            await events.drain(20)
        await api.close()
    assert [(e["message"], e["count"]) for e in server.posted_events] == [("b", 1), ("a", 3)]


@in_loop
async def test_a_pod_that_gets_a_withdrawn_id_from_an_old_list_is_told():
    async with node() as n:
        old_list = n.kubelet.registry.devices[NIC]
        n.configure(RAILS)
        await n.kubelet.wait_for(NIC, lambda nics: len(nics) == 8)
        n.kubelet.registry.devices[NIC] = old_list
        await n.admit(nics=10, name="job")
        assert (await n.event("WithdrawnDevices", "job"))["message"].endswith(": mlx5_4 mlx5_9")


@in_loop
async def test_a_pod_whose_strategy_failed_gets_a_warning():
    binder = {"name": "tests.support.stages:Unruly", "options": {"how": "raise"}}
    async with node(config={"strategies": {"mine": {"binder": binder}}}) as n:
        await n.admit(gpus=1, name="job", strategy="mine")
        assert "on purpose" in (await n.event("StrategySkipped", "job"))["message"]
