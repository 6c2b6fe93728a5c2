import asyncio
import contextlib
import logging
import os
import random
import shutil
import socket

import grpc
import pytest

from devplugin.frontends.deviceplugin import deviceplugin_pb2 as pb
from devplugin.frontends.deviceplugin.folder import Folder
from devplugin.frontends.deviceplugin.plugin import Endpoints
from devplugin.model import InputError
from devplugin.node.idle_gate import IdleGate
from devplugin.tools.simulator import Kubelet
from devplugin.tools.simulator.registry import PluginClient, Registry
from tests.support.plugin import (
    GPU,
    NIC,
    LowestFirst,
    entries,
    eventually,
    foreign_plugin,
    in_loop,
    plugin,
    pod,
    running,
    served,
    short_folder,
)


@pytest.fixture
def root():
    with short_folder() as folder:
        yield folder


def sockets(root):
    return set(root.glob("device-plugins/devplugin-*"))


def leave_dead_socket(path):
    path.parent.mkdir(exist_ok=True)
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))
    os.utime(path, (0, 0))


async def serves(kubelet, id_):
    await kubelet.wait_for(GPU, lambda devices: devices[0].id == id_ and devices[0].healthy)


@in_loop
async def test_it_is_back_after_every_kubelet_restart():
    async with served() as (kubelet, plugins):
        for number in range(4):
            await kubelet.stop()
            if number % 2:
                await eventually(lambda: not any(plugins.streaming.values()))
            await kubelet.start()
            await kubelet.wait_for(GPU)
            await kubelet.wait_for(NIC)
            assert (await kubelet.admit(pod(str(number))))["main"].ids == {GPU: (f"g{number}",)}
        assert len(sockets(kubelet.root)) == 2


@in_loop
async def test_it_waits_for_a_folder_that_comes_late_or_is_replaced(root, caplog):
    async with plugin(root) as plugins:
        await eventually(lambda: "waiting for a writable" in caplog.text)
        for _ in range(2):
            async with Kubelet(root, random.Random(1)) as kubelet:
                await kubelet.wait_for(GPU)
                await kubelet.wait_for(NIC)
                assert all(plugins.streaming.values())
            shutil.rmtree(root / "device-plugins")


@in_loop
async def test_it_waits_for_a_socket_that_does_not_listen_and_says_so_once(root, caplog):
    leave_dead_socket(root / "device-plugins" / "kubelet.sock")
    async with plugin(root, {GPU: entries("g0")}) as plugins:
        await eventually(lambda: "kubelet.sock" in caplog.text)
        assert plugins.streaming == {GPU: False}
        async with Kubelet(root, random.Random(1)) as kubelet:
            await kubelet.wait_for(GPU)
            assert caplog.text.count("waiting for") == 1


@in_loop
async def test_it_registers_again_when_the_kubelet_hangs_up():
    async with served() as (kubelet, _):
        kubelet.registry.disconnect(GPU)
        await kubelet.wait_for(GPU)
        assert kubelet.registry.registrations == {GPU: 2, NIC: 1}


@in_loop
async def test_a_refusal_is_retried_and_logged_once(root, caplog):
    async with Kubelet(root, random.Random(1)) as kubelet, plugin(root, {"bare": entries("g0")}):
        await eventually(lambda: kubelet.registry.registrations["bare"] >= 4)
        assert caplog.text.count("unsupported version or resource name") == 1


@pytest.mark.parametrize("hang_up_on_replaced", [False, True])
@pytest.mark.parametrize(("leaves", "stays"), [("old", "new"), ("new", "old")])
@in_loop
async def test_of_two_instances_the_one_left_is_registered(
    root, caplog, leaves, stays, hang_up_on_replaced
):
    caplog.set_level(logging.INFO)
    async with Kubelet(root, random.Random(1)) as kubelet, contextlib.AsyncExitStack() as stack:
        kubelet.registry.hang_up_on_replaced = hang_up_on_replaced
        instances, paths = {}, {}
        for name in "old", "new":
            instances[name] = await stack.enter_async_context(contextlib.AsyncExitStack())
            await instances[name].enter_async_context(plugin(root, {GPU: entries(name)}))
            await serves(kubelet, name)
            paths[name] = kubelet.registry.clients[GPU].socket
        if hang_up_on_replaced:
            await eventually(lambda: "standing by" in caplog.text)
        assert kubelet.registry.registrations[GPU] == 2
        await instances[leaves].aclose()
        await serves(kubelet, stays)
        assert sockets(root) == {paths[stays]}
    assert not sockets(root)


@in_loop
async def test_an_older_instance_neither_lists_nor_registers_while_a_younger_serves(root):
    async with Kubelet(root, random.Random(1)) as kubelet, contextlib.AsyncExitStack() as stack:
        older = await stack.enter_async_context(plugin(root, {GPU: entries("old")}))
        await serves(kubelet, "old")
        async with plugin(root, {GPU: entries("new")}):
            await serves(kubelet, "new")
            async with foreign_plugin(root, NIC, "theirs"):
                await kubelet.wait_for(NIC)
            await eventually(lambda: kubelet.registry.registrations[GPU] > 2)
            older.advertise({GPU: entries("changed")})
            assert not await kubelet.registry.changes.until(
                lambda: kubelet.registry.devices[GPU][0].id != "new", 0.2
            )
            assert kubelet.registry.registrations[GPU] == 3
        await serves(kubelet, "changed")


class NewerRegistry(Registry):
    """As after 1.34: it keeps every plugin's stream, and the list of whichever spoke last."""

    def __init__(self, folder, refuses_repeats):
        super().__init__(folder)
        self.refuses_repeats = refuses_repeats

    async def _register(self, encoded, context):
        endpoint = pb.RegisterRequest.FromString(encoded).endpoint
        if all(client.socket.name != endpoint for client in self.watches):
            return await super()._register(encoded, context)
        if self.refuses_repeats:
            await context.abort(grpc.StatusCode.UNKNOWN, "device plugin already connected")
        return b""

    def disconnect(self, resource):
        pass


@pytest.mark.parametrize("refuses_repeats", [False, True])
@in_loop
async def test_a_newer_kubelet_does_not_keep_a_departed_instances_list(root, refuses_repeats):
    kubelet = Kubelet(root, random.Random(1))
    kubelet.registry = NewerRegistry(root / "device-plugins", refuses_repeats)
    async with kubelet, plugin(root, {GPU: entries("old")}):
        await serves(kubelet, "old")
        async with plugin(root, {GPU: entries("new")}):
            await serves(kubelet, "new")
        await serves(kubelet, "old")


@pytest.mark.parametrize("killed", [False, True])
@in_loop
async def test_it_takes_its_resource_back_when_another_plugin_leaves(killed):
    async with served() as (kubelet, _):
        async with foreign_plugin(kubelet.root, GPU, "theirs") as path:
            await serves(kubelet, "theirs")
            assert kubelet.registry.registrations[GPU] == 2
            if killed:  # its socket stays
                leave_dead_socket(corpse := path.with_suffix(".dead"))
                corpse.replace(path)
                await serves(kubelet, "g0")
        await serves(kubelet, "g0")


@pytest.mark.parametrize("killed", [False, True])
@in_loop
async def test_a_plugin_that_came_and_went_between_two_looks_is_noticed(killed):
    async with served() as (kubelet, _):
        leave_dead_socket(path := kubelet.root / "device-plugins/vendor.sock")
        os.utime(path, (0, 0)) if killed else path.unlink()
        await eventually(lambda: kubelet.registry.registrations == {GPU: 2, NIC: 2})


@in_loop
async def test_streams_that_the_kubelet_leaves_open_do_not_pile_up(root):
    async with Kubelet(root, random.Random(1)) as kubelet, plugin(root, {GPU: entries("g0")}):
        await kubelet.wait_for(GPU)
        [first] = sockets(root)
        async with contextlib.AsyncExitStack() as streams:
            for _ in range(64):
                client = PluginClient(GPU, first)
                await streams.enter_async_context(client.channel)
                await streams.enter_async_context(running(client.watch(lambda _: None)))
            await eventually(lambda: not first.exists() and GPU in kubelet.registry.clients)
        await eventually(lambda: kubelet.registry.registrations[GPU] == 2)
        await serves(kubelet, "g0")


@in_loop
async def test_only_our_own_dead_sockets_are_swept(root):
    async with Kubelet(root, random.Random(1)) as kubelet:
        folder = Folder(root)
        dead, alive, foreign = (
            folder.new_socket(GPU),
            folder.new_socket(NIC),
            folder.path / "x.sock",
        )
        leave_dead_socket(dead)
        leave_dead_socket(foreign)
        server = await asyncio.start_unix_server(lambda _, writer: writer.close(), alive)
        os.utime(alive, (0, 0))
        async with server, plugin(root):
            await kubelet.wait_for(GPU)
            await eventually(lambda: not dead.exists())
            assert alive.exists() and foreign.exists()


@in_loop
async def test_the_longest_folder_works_and_a_longer_one_is_refused(root):
    longest = root / ("x" * (106 - len(bytes(Folder(root).new_socket(GPU)))))
    async with Kubelet(longest, random.Random(1)) as kubelet, plugin(longest):
        assert await kubelet.wait_for(GPU)
    with pytest.raises(InputError, match="too long"):
        Endpoints(longest.with_name(longest.name + "x"), LowestFirst(), IdleGate())
