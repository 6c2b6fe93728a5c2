"""The daemon between a simulated kubelet and the runtime's end of NRI. A real containerd is in
`tests/e2e/check_nri.py`.
"""

import asyncio
import contextlib
import json
import os
import struct

import pytest

from devplugin.frontends.nri import nri_pb2 as pb
from devplugin.frontends.nri import plugin
from devplugin.frontends.nri.adjustment import UNLIMITED
from devplugin.frontends.nri.runtime import highest_memlock
from tests.support.daemon import bench
from tests.support.plugin import GPU, NIC, eventually, in_loop

CPUS = sorted(os.sched_getaffinity(0))
POD = pb.PodSandbox(id="sandbox", namespace="default", name="job", uid="job")
GRANTED = {"devplugin/nics:rdma/hca": "mlx5_0"}


class Runtime:
    """One connection. It sends its calls a few bytes to a frame, as a runtime may."""

    def __init__(self, reader, writer):
        self.reader, self.writer, self.number = reader, writer, -1

    def send(self, channel, number, kind, message):
        data = struct.pack(">IIBB", message.ByteSize(), number, kind, 0)
        data += message.SerializeToString()
        for start in range(0, len(data), 7):
            piece = data[start : start + 7]
            self.writer.write(struct.pack(">II", channel, len(piece)) + piece)

    async def receive(self):
        channel, length = struct.unpack(">II", await self.reader.readexactly(8))
        data = await self.reader.readexactly(length)
        return (channel, *struct.unpack(">IIBB", data[:10])), data[10:]

    async def call(self, method, request):
        self.number += 2
        payload = request if isinstance(request, bytes) else request.SerializeToString()
        self.send(1, self.number, 1, pb.Call(method=method, payload=payload))
        header, message = await self.receive()
        assert header == (1, len(message), self.number, 2, 0)
        reply = pb.Reply.FromString(message)
        assert reply.status.code == 0
        return reply.payload

    async def greet(self, *containers):
        (channel, *_), message = await self.receive()
        assert (channel, pb.Call.FromString(message).method) == (2, "RegisterPlugin")
        settings = pb.ConfigureRequest(runtime_name="runtime", runtime_version="1\x1b[2J")
        assert pb.ConfigureResponse.FromString(await self.call("Configure", settings)).events == 8
        self.send(2, 1, 2, pb.Reply())  # it may come this late
        for part in {"containers": containers, "more": True}, {"pods": [POD]}:
            answer = await self.call("Synchronize", pb.SynchronizeRequest(**part))
            assert pb.SynchronizeResponse.FromString(answer).more == ("more" in part)
        return self

    async def create(self, annotations, **container):
        request = pb.CreateContainerRequest(
            pod=POD, container={"annotations": annotations, **container}
        )
        answer = await self.call("CreateContainer", request)
        return pb.CreateContainerResponse.FromString(answer).adjust


@contextlib.asynccontextmanager
async def listening(n):
    """Yields what accepts the plugin's next connection."""
    accepted, runtimes = asyncio.Queue(), []

    def accept(*streams):
        runtimes.append(Runtime(*streams))
        accepted.put_nowait(runtimes[-1])

    server = await asyncio.start_unix_server(accept, n.root / "nri.sock")
    try:
        yield accepted.get
    finally:
        server.close()
        for runtime in runtimes:
            runtime.writer.close()


@contextlib.asynccontextmanager
async def node(config="nri: {memlockMiB: 1, cpus: near}", **options):
    cpus = {0: frozenset(CPUS[:1]), 1: frozenset(CPUS[-1:])}
    async with (
        bench("hgx-h100", config) as n,
        n.serving(nri_socket=n.root / "nri.sock", node_cpus=cpus, **options),
    ):
        await eventually((n.root / "state/control.sock").exists)
        yield n


@pytest.mark.parametrize(
    ("nics", "wants", "gets_memlock"),
    [
        ({}, {GPU: 2, NIC: 2}, True),
        ({}, {GPU: 2}, False),
        ({"pools": [{"resource": NIC, "mode": "pool", "shares": 4}]}, {GPU: 1, NIC: 1}, True),
        ({"accompany": {"enabled": True}, "pools": []}, {GPU: 1}, True),
    ],
)
@in_loop
async def test_what_allocate_granted_decides_the_adjustment(nics, wants, gets_memlock):
    config = json.dumps({"nics": nics, "nri": {"memlockMiB": 1, "cpus": "near"}})
    async with node(config) as n, listening(n) as accept:
        runtime = await (await accept()).greet()
        got = await n.allocate(wants)
        annotations = dict(pair for each in got.answers for pair in each.annotations.items())
        made = await runtime.create(annotations)
        limits = [(each.type, each.soft, each.hard) for each in made.rlimits]
        assert limits == [("RLIMIT_MEMLOCK", 1 << 20, 1 << 20)] * gets_memlock
        assert made.linux.resources.cpu.cpus == got.env["DEVPLUGIN_CPUS"] == str(CPUS[0])
        # A second instance is asked next, and sees what the first has done.
        assert not (await runtime.create({**annotations, **made.annotations})).ByteSize()


@in_loop
async def test_no_call_gets_an_error():
    async with node() as n, listening(n) as accept:
        runtime = await (await accept()).greet()
        assert await runtime.call("CreateContainer", b"\xff") == b""
        assert await runtime.call("SomethingNew", b"") == b""
        assert (await runtime.create(GRANTED)).rlimits


@in_loop
async def test_status_and_doctor_follow_the_connection_through_a_restart_of_the_runtime():
    async def doctor():
        flags = "--topology=hgx-h100", f"--kubelet-dir={n.root}", "-o", "json"
        checks = json.loads(await n.command("doctor", *flags))["checks"]
        return next(check["status"] for check in checks if check["id"] == "kube.nri")

    async with node() as n:
        for _ in range(2):
            status = await n.status()
            assert (status["nri"]["connected"], status["not_ready"]) == (False, None)
            assert "NRI is not connected" in status["warnings"][-1]
            assert await doctor() == "warn"
            async with listening(n) as accept:
                assert (await (await (await accept()).greet()).create(GRANTED)).rlimits
                shown = await n.command("status")
                assert "NRI: runtime 1" in shown and "\x1b" not in shown
                assert await doctor() == "pass"


@in_loop
async def test_only_a_live_container_that_has_missed_something_gets_an_event():
    def listed(name, annotations, state=pb.Container.RUNNING):
        return {"name": name, "pod_sandbox_id": POD.id, "state": state, "annotations": annotations}

    async with node("version: 1") as n, listening(n) as accept:
        runtime = await (await accept()).greet()
        seen = dict((await runtime.create(GRANTED)).annotations)
        runtime.writer.close()
        await (await accept()).greet(
            listed("adjusted", GRANTED | seen),
            listed("ended", GRANTED, pb.Container.STOPPED),
            listed("needs-nothing", {"devplugin/gpus:nvidia.com/gpu": "GPU0"}),
            listed("stranger", {}),
            listed("missed", GRANTED),
        )
        assert "Container missed " in (await n.event("NotAdjusted", "job"))["message"]
        assert n.events() == [("NotAdjusted", "job")]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda r: r.send(2, 1, 2, pb.Reply(status={"code": 2, "message": "no"})), "refused: 'no'"),
        (lambda r: r.writer.write(b"HTTP/1.1 400 Bad Request\r\n"), "does not speak NRI"),
        (lambda r: r.writer.write(struct.pack(">II", 1, 1 << 30)), "over the limit"),
    ],
)
@in_loop
async def test_a_socket_that_will_not_have_us_is_named_and_pods_are_admitted(answer, cause, caplog):
    async with node() as n, listening(n) as accept:
        answer(await accept())
        await eventually(lambda: cause in caplog.text)
        assert cause in (await n.status())["nri"]["trouble"]
        assert await n.allocate({GPU: 1})


@in_loop
async def test_a_runtime_that_cannot_raise_the_limit_is_asked_for_its_own(monkeypatch):
    monkeypatch.setattr(plugin, "highest_memlock", lambda process: 65536)
    async with node("version: 1") as n, listening(n) as accept:
        [limit] = (await (await (await accept()).greet()).create(GRANTED)).rlimits
        assert limit.hard == 65536
        assert "only its own 64 KiB" in (await n.status())["warnings"][-1]


@in_loop
async def test_a_runtime_out_of_sight_is_trusted_with_a_warning(monkeypatch):
    monkeypatch.setattr(plugin, "highest_memlock", lambda process: None)
    monkeypatch.setattr(plugin.resource, "getrlimit", lambda kind: (65536, 65536))
    async with node() as n, listening(n) as accept:
        [limit] = (await (await (await accept()).greet()).create(GRANTED)).rlimits
        assert limit.hard == 1 << 20
        assert "crash-loop" in (await n.status())["warnings"][-1]


@in_loop
async def test_a_lower_limit_from_elsewhere_stands_and_is_reported():
    async with node() as n, listening(n) as accept:
        runtime = await (await accept()).greet()
        for limit in UNLIMITED, 65536:
            made = await runtime.create(
                GRANTED, rlimits=[{"type": "RLIMIT_MEMLOCK", "soft": limit}]
            )
            assert not made.rlimits
        assert "only 64 KiB" in (await n.event("NotAdjusted", "job"))["message"]
        assert len(n.events()) == 1


@pytest.mark.parametrize(
    ("hard", "bounding", "users", "highest"),
    [
        ("65536", "000001ffffffffff", "0 0 4294967295", UNLIMITED),
        ("65536", "000001fffeffffff", "0 0 4294967295", 65536),
        ("65536", "000001ffffffffff", "0 1000 1", 65536),
        ("unlimited", "0000000000000000", "0 0 4294967295", UNLIMITED),
    ],
)
def test_the_highest_limit_follows_from_the_runtimes_process(
    tmp_path, hard, bounding, users, highest
):
    assert highest_memlock(tmp_path) is None
    (tmp_path / "limits").write_text(f"Max locked memory    4096    {hard}    bytes\n")
    (tmp_path / "status").write_text(f"CapBnd:\t{bounding}\n")
    (tmp_path / "uid_map").write_text(f"   {users}\n")
    assert highest_memlock(tmp_path) == highest


@in_loop
async def test_a_shadow_leaves_the_runtime_alone():
    async with node(shadow=True) as n:
        assert (await n.status())["nri"] is None
