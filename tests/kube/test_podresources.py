import contextlib
import math

import pytest

from devplugin.kube.podresources import PodResources, Unavailable
from devplugin.model import PodName
from tests.support.plugin import GPU, NIC, container, in_loop, pod, served


@contextlib.asynccontextmanager
async def listing():
    async with served() as (kubelet, _), PodResources(kubelet.root) as resources:
        yield kubelet, resources


@in_loop
async def test_the_list_follows_what_containers_hold():
    async with listing() as (kubelet, resources):
        await kubelet.admit(pod("a", container(gpus=2, nics=1), container("idle")))
        name = PodName("default", "a")
        held = {"main": {GPU: {"g0", "g1"}, NIC: {"n0"}}, "idle": {}}
        assert await resources.list(10) == {name: held}
        kubelet.delete(name)
        await kubelet.admit(pod("a"))
        assert await resources.list(10) == {name: {"main": {GPU: {"g0"}}}}


@in_loop
async def test_a_bystander_is_left_out_only_while_it_is_one_and_holds_nothing():
    async with listing() as (kubelet, resources):
        name = PodName("default", "a")
        await kubelet.admit(pod("a", container()))
        assert [await resources.list(10, {name}) for _ in range(2)] == [{}, {}]
        assert await resources.list(10) == {name: {"main": {}}}
        kubelet.delete(name)
        await kubelet.admit(pod("a"))
        assert await resources.list(10, {name}) == {name: {"main": {GPU: {"g0"}}}}


@in_loop
async def test_a_throttled_call_is_retried():
    async with listing() as (kubelet, resources):
        kubelet.throttled_lists = 3
        assert await resources.list(10) == {}
        assert kubelet.throttled_lists == 0


@pytest.mark.parametrize(
    ("switch", "value", "seconds", "cause"),
    [
        ("throttled_lists", math.inf, 0.3, "throttled"),
        ("list_delay_seconds", 30, 0.02, "timeout"),
        ("list_gone", True, 10, "unreachable"),
    ],
)
@in_loop
async def test_a_failure_names_its_cause(switch, value, seconds, cause):
    async with listing() as (kubelet, resources):
        setattr(kubelet, switch, value)
        with pytest.raises(Unavailable) as raised:
            await resources.list(seconds)
        assert raised.value.cause == cause


@in_loop
async def test_the_first_call_after_a_restart_works():
    async with listing() as (kubelet, resources):
        assert await resources.list(10) == {}
        await kubelet.restart()
        assert await resources.list(10) == {}
        await kubelet.stop()
        with pytest.raises(Unavailable, match="unreachable"):
            await resources.list(10)
        await kubelet.start()
        assert await resources.list(10) == {}
