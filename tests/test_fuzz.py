"""Seeded fuzzing of every reader of outside bytes: each refuses clearly, or gives a usable value.

`FUZZ=100` runs a hundred times as many cases. Nothing here opens a connection, runs a program or
imports a module that an input names.
"""

import asyncio
import contextlib
import json
import os
import random
import re
import struct
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import msgspec
import pytest
import yaml
from google.protobuf.message import DecodeError

from devplugin import kube, topology
from devplugin.cli.render import doctor_report, machine_report, probe_report, status_report
from devplugin.config import Config, loads, named
from devplugin.daemon import protocol
from devplugin.daemon.commands import Commands
from devplugin.extender import protocol as extender
from devplugin.extender.cache import ClusterCache, NodeManifest
from devplugin.extender.judging import verdicts
from devplugin.extender.summary import summarise
from devplugin.frontends.deviceplugin.folder import Folder
from devplugin.frontends.dra import claims
from devplugin.frontends.dra.plan import users_of
from devplugin.frontends.nri import nri_pb2, ttrpc
from devplugin.hardware import numa, pci, rdma
from devplugin.health import Tracker
from devplugin.kube import podresources, podresources_pb2
from devplugin.kube.api import ApiResponse
from devplugin.kube.kubeconfig import Kubeconfig, Program
from devplugin.kube.login import Login
from devplugin.kube.manifests import PodManifest
from devplugin.model import InputError
from devplugin.model.claims import ClaimName
from devplugin.node import allocations_file, config_source, nvml_release
from devplugin.node.allocations import Allocations
from devplugin.node.conflicts import withheld
from devplugin.node.state_store import StateStore
from devplugin.placement import Cause, decide
from devplugin.placement.explanation import Explanation
from devplugin.placement.request import first_request, free_ids
from devplugin.publish import report
from devplugin.publish.kubelet_config import read_topology_manager
from devplugin.resources import build_resources
from devplugin.strategy.registry import Strategies, is_built_in
from devplugin.system.cdi import CdiSpecs
from devplugin.system.files import StateFile, read_text
from devplugin.tools.doctor import host
from devplugin.tools.doctor.kubernetes import plugin_folder
from devplugin.tools.doctor.report import BootReport
from devplugin.tools.migrate import translate
from devplugin.tools.probe import link, ports, results
from devplugin.topology import nccl, topo_json
from devplugin.topology.overlay import overlay
from tests.support.node import StandInNode, vpd, write
from tests.topology.test_hwloc import LSTOPO
from tests.topology.test_nccl import DUMP
from tests.topology.test_smi import PASTE

TESTS = Path(__file__).parent
WRITTEN = TESTS / "released/golden/written"
NODE = topology.parse(read_text(WRITTEN / "state/machine.json"), "")
SMALL = topology.parse(DUMP, "")

# Each is spelled as JSON, YAML or XML would have it, and stands in for a value or for a word.
ODD = [
    *rb'null true [] {} [[]] [null] {"":{}} "" "x" 0 -1 1 2 0.5 -0.0 1e-320 1e308 1e999'.split(),
    *rb"NaN .inf 257 2147483648 9223372036854775808 0x10 0o9 1:2 0b_ 2024-13-45 ~ = <<".split(),
    *rb'"\ud800" "a\udfffb" "\U00110000" "\u0000" "a\nb" "\u001b[2J" "[/b]" "{0}%s" "["'.split(),
    *rb'"*" "../x" "a::1" "1e999999999" "9e27Ei" \ud800 &#xD800; &x; *x !!set !x [1,"a"]'.split(),
    *(b"&x [*x]", b"&x {exec: *x}", b"{[]: 1}", b"{1: 2}", b"!!binary gA==", b"!!int ''"),
    *(b"!!float x", b"!!bool x", b"!!set {a}", b"\xff", b'"\xed\xa0\x80"', b"\0", b"\t", b"\r"),
    *(each.encode() for each in ("²", '"²"', "٣", '"İß"', "\u2028", "\ufeff", "\x85")),
    *(b"9" * 30, b"9" * 400, b"9" * 5000, b'"%s"' % (b"9" * 5000), b"x" * 300),
    *(b"[" * n + b"]" * n for n in (20, 600, 1200)),
    b'{"a":' * 1200 + b"1" + b"}" * 1200,
]


def mutated(rng, data):
    """Changes a value of the document, or else its words, lines or bytes."""
    if data.startswith(b"{") and rng.random() < 0.6:
        return with_another_value(rng, json.loads(data))
    for _ in range(rng.choice([1, 1, 2, 4])):
        unit = rng.choice([rb"[\w.]+", rb"[\w.]+", rb"\d+", rb".*\n?", rb"(?s).", rb"\b"])
        found = list(re.finditer(unit, data)) or [re.match(b"", data)]
        (start, end), other = rng.choice(found).span(), rng.choice(found)[0]
        new = rng.choice([*rng.choices(ODD, k=3), other, other * 2, b"", rng.randbytes(1)])
        data = data[:start] + new + (data[end:] if rng.random() < 0.97 else b"")
    return data


def with_another_value(rng, tree):
    def places(value):
        if isinstance(value, dict | list):
            for key in value if isinstance(value, dict) else range(len(value)):
                yield value, key
                yield from places(value[key])

    (parent, key), (other, other_key) = rng.choices(list(places(tree)), k=2)
    old = parent[key]
    match rng.randrange(8):
        case 0:
            del parent[key]
        case 1:
            parent[key] = json.loads(json.dumps(other[other_key]))
        case 2 if isinstance(parent, list):
            parent.append(old)
        case 2 | 3 if isinstance(parent, dict):
            parent.update(rng.choice([{"@odd": old}, {"extra": "@odd"}]))
        case _:
            parent[key] = "@odd"
    same_type = rb'"' if isinstance(old, str) else rb"-?\d"  # which gets past a reader's first step
    odd = rng.choice([ODD, [each for each in ODD if re.match(same_type, each)]])
    return json.dumps(tree).encode().replace(b'"@odd"', rng.choice(odd))


def sendable(*values):
    """Fails on what no log, file or answer could carry, such as half a surrogate pair."""
    msgspec.json.encode(values, enc_hook=str)


def place(snapshot, config):
    conditions = Tracker(None, "").assess(snapshot, config.health, None, 0)
    resources = build_resources(snapshot, config, conditions)
    free, strategies = free_ids(resources), Strategies(config)
    if wants := {resource: 1 for resource, ids in free.items() if ids}:
        for strategy in None, *config.strategies:
            decision = decide(first_request(wants, free, strategy), resources, strategies)
            assert {each.cause for each in decision.fallbacks} <= {Cause.NO_FIT}, decision.fallbacks
    sendable(config, resources.warnings, resources.left_out)
    return resources


def config_text(text):
    def is_ours(config):
        return all(map(is_built_in, config.strategies.values()))

    config = loads(text, "config", lambda config: is_ours(config) and Strategies(config))
    return lambda: is_ours(config) and place(NODE, config)


# A reader takes the file that holds the input. It returns the next step, which may not fail.


def config(path):
    text = read_text(path)
    entries = named.in_manifest(text, "file") or named.in_values(text, "file") or {"only": text}
    return config_text(entries[named.pick(entries, named.DEFAULT, "file")])


def config_import(path):
    imported = translate({path.name: read_text(path)})
    path.write_text(imported.yaml)
    return lambda: (sendable(imported), config(path)())


def usable(snapshot):
    resources = place(snapshot, Config())
    machine_report.show(resources)
    topology.parse(topo_json.dump(snapshot.machine, {}, snapshot.warnings), "what we wrote")


def machine(path):
    snapshot = topology.parse(read_text(path), "file")
    return lambda: usable(snapshot)


def nccl_overlay(path):
    tree = nccl.read_tree(read_text(path), "file")
    return lambda: usable(overlay(SMALL, tree))


def faults(path):
    tracker = Tracker(StateStore(path.parent).faults, "this-boot")
    conditions = tracker.assess(NODE, Config().health, None, 2e9)
    sendable(tracker.saved, [datetime.fromtimestamp(each.since) for each in conditions.values()])


def allocations(path):
    file = allocations_file.AllocationsFile(path.parent, read_only=True)
    saved = file.exchange(allocations_file.NOTHING, write=False)
    resources = build_resources(NODE, Config())
    return lambda: sendable(saved, withheld(Allocations(records=saved.allocations), resources))


def state_file(shape):
    return lambda path: sendable(StateFile.of_json(path, shape).load())


def doctor_json(path):
    write(path.parent / "sys/kernel/random", boot_id="this-boot")
    found = BootReport(path.parent, path.parent).load()
    return lambda: found and doctor_report.show(found, verbose=True)


def judge(node, pod):
    cache = ClusterCache()
    node = {"metadata": {"name": "n", "annotations": {report.ANNOTATION: node}}}
    cache.node_store.put(msgspec.convert(node, NodeManifest))
    (verdict,) = verdicts(cache, pod.to_model(), ["n"], 60).values()
    sendable(getattr(verdict, "reason", ""), summarise(cache, (), None))


def node_report(path):
    report.read(text := read_text(path))
    return lambda: judge(text, msgspec.convert(POD, PodManifest))


def extender_call(path):
    call = extender.read_nodes_call(path.read_bytes())
    return lambda: (judge(REPORT, call.pod), extender.filter_result(call, call.names, {}, {}))


def preempt_call(path):
    _, victims = extender.read_preempt_call(path.read_bytes())
    return lambda: extender.preempt_result(victims)


def api_server(use):
    """A reader of the API server's answers, which come from memory."""

    async def ask(path):
        async def body():
            yield path.read_bytes() + b"\n"

        carrier = SimpleNamespace(
            open=lambda _: contextlib.nullcontext(ApiResponse(200, "", body()))
        )
        return await use(kube.Api(carrier, "n"))

    return lambda path: asyncio.run(ask(path))


async def pod_list(api):
    await ClusterCache().watches(api)[1].list_once()


async def node_event(api):
    node = kube.follow_node(api)
    await node.watch._watch("1")
    if metadata := node.latest and node.latest.metadata:
        (tracker := Tracker(None, "")).cordons.annotate(metadata.annotations, 0)
        conditions = tracker.assess(NODE, Config().health, None, 0)
        sendable(conditions, tracker.cordons.warnings, metadata.managers("metadata", "labels"))


async def claim_and_pod(api):
    """One document stands for both, since their fields differ."""
    if found := await claims.get_claim(api, ClaimName("d", "c", "u")):
        users = users_of(found.slots, await claims.get_consumer(api, [found]))
        sendable(found.slots, found.strategies, [user.spec for user in users])


def pod_resources(path):
    data = path.read_bytes()
    sendable(list(podresources.PodResources(path)._decode(data, set()).items()))
    podresources._decode_inventory(b"", data)


def listed_pod():
    pod = podresources_pb2.PodResources(name="p", namespace="d")
    container = pod.containers.add(name="c", cpu_ids=[1])
    container.devices.add(resource_name="a/b", device_ids=["0"]).topology.nodes.add(ID=1)
    container.dynamic_resources.add(claim_name="c").claim_resources.add(device_name="gpu-0")
    return podresources_pb2.ListPodResourcesResponse(pod_resources=[pod.SerializeToString()])


def kubeconfig(path):
    found = Kubeconfig([path])
    picked = *found.pick(), found.namespace()
    return lambda: sendable(picked)


def exec_credential(path):
    login = Login(Program("client.authentication.k8s.io/v1", "never run"), None)
    with mock.patch.object(login, "_output", mock.AsyncMock(return_value=path.read_bytes())):
        credential = asyncio.run(login.run())
    return lambda: sendable(credential, credential.expired)


def control_request(path):
    class Decoding(Commands):
        async def _carry_out(self, command):
            return protocol.Reply(message=str(NODE.machine.find(getattr(command, "device", ""))))

    asyncio.run(Decoding(mock.Mock(), None, None, None).answer(path.read_bytes()))


def control_reply(path):
    with mock.patch("devplugin.system.control.ask", return_value=path.read_bytes()):
        status = protocol.send(path.parent, protocol.GetStatus()).status
    return lambda: status and status_report.show(status)


def probe_baseline(path):
    standards = results.Standards(baseline=results.read_baseline(read_text(path), "file"))
    judged = (*map(standards.judge, PROBED.results), *standards.vanished((), results.Test))
    return lambda: show_probe((*judged, *standards.unlinked(NODE.machine)))


def show_probe(found):
    probe_report.show(msgspec.structs.replace(PROBED, results=tuple(found)))


def probe_message(path):
    async def receive():
        reader = asyncio.StreamReader()
        reader.feed_data(path.read_bytes() + b"\n")
        reader.feed_eof()
        kinds = link.Hello | link.Welcome | link.Ready | link.TransferStep | link.MatrixRow
        return await link.receive(reader, kinds, 60)

    message = asyncio.run(receive())
    return lambda: (link.encode(message), show_probe(getattr(message, "results", ())))


def sysfs(path):
    """Each line of the input is an attribute, with `|` for its line breaks."""
    root = path.with_name("node")
    if root not in STAND_INS:
        STAND_INS[root] = StandInNode(root, SMALL.machine).roots
    roots = STAND_INS[root]
    for name, text in zip(ATTRIBUTES, path.read_bytes().split(b"\n"), strict=False):
        (roots.sysfs / name).parent.mkdir(parents=True, exist_ok=True)
        (roots.sysfs / name).write_bytes(text.replace(b"|", b"\n"))
    function = roots.sysfs / _PCI
    pci.VpdCache().card_id(function)
    nics = rdma.scan(pci.PciTree(roots.sysfs), roots.dev, [], pci.VpdCache())
    sendable(pci.read_function(function, with_acs=True), host.interfaces(roots.sysfs))
    sendable(host.memlock(roots.sysfs), rdma.roce_v2_gids(roots.sysfs / _PORT))
    sendable(ports.pcie_limit(SMALL.machine.nics[0], roots.sysfs), nics)
    sendable(numa.read_numa_nodes(roots.sysfs))


def files(*patterns):
    return [path.read_bytes() for each in patterns for path in sorted(TESTS.glob(each))]


def and_as_json(texts):
    return [*texts, *(next(yaml.load_all(text, yaml.BaseLoader)) for text in texts)]


STAND_INS = {}
_PCI, _PORT = "bus/pci/devices/0000:1b:00.0", "class/infiniband/mlx5_0/ports/1"
ATTRIBUTES = {
    "devices/system/node/node0/cpulist": b"0-3,8",
    "devices/system/node/node0/distance": b"10 21",
    "devices/system/node/node0/meminfo": b"Node 0 MemTotal: 1024 kB|Node 0 MemFree: 1 kB",
    "devices/system/node/node0/hugepages/hugepages-2048kB/nr_hugepages": b"4",
    "devices/system/node/node1/cpulist": b"",
    "devices/system/node/node1/distance": b"21 10",
    "devices/system/node/node1/meminfo": b"Node 1 MemTotal: 1024 kB",
    f"{_PCI}/numa_node": b"1",
    f"{_PCI}/vendor": b"0x15b3",
    f"{_PCI}/current_link_width": b"16",
    f"{_PCI}/current_link_speed": b"32.0 GT/s PCIe",
    f"{_PCI}/vpd": vpd(b"card", V3=b"abc"),
    f"{_PCI}/config": b"." * 256 + b"\x01\x00\x81\x10....\x0d\x00\x01\x00..\x0c\x00",
    f"{_PORT}/state": b"4: ACTIVE",
    f"{_PORT}/rate": b"400 Gb/sec (4X NDR)",
    f"{_PORT}/gids/0": b"0000:0000:0000:0000:0000:ffff:0a00:0001",
    f"{_PORT}/gid_attrs/types/0": b"RoCE v2",
    f"{_PORT}/gid_attrs/ndevs/0": b"eth0",
    "class/net/eth0/mtu": b"9000",
    "self/limits": b"Max locked memory 65536 65536 bytes",
    "self/status": b"CapEff: 00004000",
}
REPORT = read_text(WRITTEN / "report.json")
PROBED = msgspec.json.decode(read_text(WRITTEN / "baseline.json"), type=results.ProbeReport)
STATUS = json.loads(read_text(WRITTEN / "status-reply.json"))
POD = yaml.safe_load("""
metadata: {name: p, namespace: d, uid: u, annotations:
  {devplugin/strategy: spread, devplugin/require: "nvlink,same-numa,rails",
   devplugin/rails: "0-3,6"}}
spec:
  nodeName: n
  initContainers: [{name: i, restartPolicy: Always, resources: {limits: {rdma/hca: 1}}}]
  containers:
  - {name: c, resources: {limits: {nvidia.com/gpu: 2000m}}, env: [{name: NCCL_IB_HCA, value: x}]}
status: {phase: Running, startTime: "2025-01-01T00:00:00Z"}
""")
CLAIM_AND_POD = """
metadata: {name: p, uid: u, ownerReferences: [{kind: Pod}]}
spec:
  resourceClaims: [{name: a, resourceClaimName: c}]
  containers: [{name: m, resources: {claims: [{name: a, request: r}]}}]
status:
  reservedFor: [{resource: pods, name: p, uid: u}]
  extendedResourceClaimStatus: {requestMappings: [{containerName: m, requestName: r}]}
  allocation:
    devices:
      results: [{request: r/s, driver: devplugin, pool: n/a, device: slot-0}]
      config: [{source: FromClaim, opaque: {driver: devplugin, parameters: {strategy: spread}}}]
"""
NODE_EVENT = """
type: MODIFIED
object: {metadata: {name: n, resourceVersion: "2", annotations: {cordon.devplugin/GPU0: fan},
  managedFields: [{manager: m, fieldsV1: {"f:metadata": {"f:labels": {}}}}]}}
"""
CONFIGS = [
    "strategy: a\nstrategies: {a: {filters: [{name: min-rate, options: {gbps: 300}}, near-nic,\n"
    "  {name: numa-nodes, options: {nodes: [0]}}], binder: {name: affinity, options: {}}}}",
    "gpus: {mig: single, timeSlicing: [{replicas: 2}], memory: {devices: [GPU0], unitMiB: 8192}}",
    "kind: ConfigMap\ndata:\n  a.yaml: |\n    nics: {include: [{name: ['nic_[0-3]']}]}\n",
]
VALUES = "configs:\n  default:\n    health: {cordon: [GPU0], holdDownSeconds: 1.5}\n  b: {}"
KUBECONFIG = """
current-context: a
contexts: [{name: a, context: {cluster: c, user: u, namespace: d}}]
clusters: [{name: c, cluster: {server: "https://cluster.invalid", certificate-authority: ca.pem,
  extensions: [{name: e, extension: {k: v}}]}}]
users: [{name: u, user: {token: t, exec: {apiVersion: v1, command: ./x, env: [{name: A}]}}}]
"""
FAULTS = """{"version": 1, "bootId": "this-boot", "gpus": {"GPU-0": {"xids": {"119": 1}}},
"annotated": {"GPU1": {"reason": "fan", "since": 2}}}"""
ALLOCATION = {"resource": "nvidia.com/gpu", "ids": ["GPU-2::1"], "pod": ["d", "p"], "uid": "u"}
CREDENTIAL = {"token": "t", "expirationTimestamp": "2030-01-01T00:00:00Z"}
CDI = {"kind": "a.com/gpu", "devices": [{"name": "0:1", "containerEdits": {"env": ["A=1"]}}]}
KUBELET = "kind: KubeletConfiguration\ntopologyManagerPolicy: restricted\ntopologyManagerScope: pod"
MESSAGES = [
    {"type": "Hello", "protocol": 1, "host": "a", "roster": "b"},
    {"type": "Ready", "rails": {"a": {"link_layer": "ethernet", "limit": None, "obstacle": None}}},
    {"type": "Step", "obstacle": {"reason": "a", "cure": "b"}},
    {"type": "Row", "results": PROBED.results},
]
FROM_THE_API = kube.ApiError, msgspec.DecodeError


class Row(NamedTuple):
    """A reader, with inputs that it accepts. One with no `refusals` passes over bad input."""

    read: Callable
    seeds: list
    refusals: type | tuple = InputError
    cases: int = 40
    file: str = "input"


def state(read, name):
    return Row(read, files(f"released/golden/written/**/{name}"), (), file=name)


def cdi(path):
    sendable(CdiSpecs([path.parent]).names())


def nri_stream(path):
    async def read():
        reader, writer = asyncio.StreamReader(), mock.Mock(drain=mock.AsyncMock())
        reader.feed_data(path.read_bytes())
        reader.feed_eof()
        with contextlib.suppress(EOFError):
            await ttrpc.Connection(reader, writer).serve(nri_pb2.Call(), lambda *_: b"")

    asyncio.run(read())


def nri_frame(channel, message):
    body = message.SerializeToString()
    return struct.pack(">IIIIBB", channel, 10 + len(body), len(body), 1, channel, 0) + body


READERS = {
    "config": Row(
        config, [*and_as_json([*files("released/configs/e*"), *CONFIGS]), VALUES], cases=20
    ),
    "config import": Row(config_import, files("tools/migrate/samples/*"), cases=20),
    "topology JSON": Row(
        machine,
        [topo_json.dump(SMALL.machine, {}, ["w"]), topo_json.dump(NODE.machine, {}, (), 1)],
        cases=20,
    ),
    "nvidia-smi table": Row(machine, [PASTE], cases=20),
    "NCCL XML": Row(machine, [DUMP], cases=20),
    "hwloc XML": Row(machine, [LSTOPO], cases=20),
    "NCCL overlay": Row(nccl_overlay, [DUMP], cases=20),
    "faults.json": Row(faults, [*files("released/**/faults.json"), FAULTS], (), file="faults.json"),
    "claim and pod": Row(
        api_server(claim_and_pod), [yaml.safe_load(CLAIM_AND_POD)], (*FROM_THE_API, InputError)
    ),
    "grants.json": state(allocations, "grants.json"),
    "allocations.json": Row(
        allocations, [{"version": 1, "allocations": [ALLOCATION]}], (), file="allocations.json"
    ),
    "last-good-config.json": state(state_file(config_source._LastGood), "last-good-config.json"),
    "release.json": state(state_file(nvml_release._Request), "release.json"),
    "decision": Row(state_file(Explanation), STATUS["status"]["decisions"], ()),
    "doctor.json": state(doctor_json, "doctor.json")._replace(cases=10),
    "node report": Row(node_report, [REPORT]),
    "extender call": Row(
        extender_call,
        [
            {"Pod": POD, "NodeNames": ["n"]},
            {"Pod": POD, "Nodes": {"items": [{"metadata": {"name": "n"}}]}},
        ],
    ),
    "preempt call": Row(
        preempt_call,
        [
            {"Pod": POD, "NodeNameToMetaVictims": {"n": {"Pods": [{"UID": "u"}]}}},
            {"Pod": POD, "NodeNameToVictims": {"n": {"Pods": [POD], "NumPDBViolations": 1}}},
        ],
    ),
    "pod list": Row(api_server(pod_list), [{"metadata": {}, "items": [POD]}], FROM_THE_API),
    "node event": Row(api_server(node_event), [yaml.safe_load(NODE_EVENT)], FROM_THE_API),
    "PodResources": Row(pod_resources, [listed_pod().SerializeToString()], DecodeError),
    "kubeconfig": Row(kubeconfig, and_as_json([KUBECONFIG])),
    "exec credential": Row(
        exec_credential,
        [{"apiVersion": "client.authentication.k8s.io/v1", "status": CREDENTIAL}],
        kube.ApiError,
    ),
    "kubelet config": Row(lambda p: sendable(read_topology_manager(p)), and_as_json([KUBELET])),
    "kubelet checkpoint": Row(
        lambda path: sendable(plugin_folder(Folder(path.parent), ())),
        [{"Data": {"RegisteredDevices": {"a/b": ["0"], "a/c": None}}, "Checksum": 1}],
        (),
        file="kubelet_internal_checkpoint",
    ),
    "CDI JSON": Row(cdi, [CDI], (), file="spec.json"),
    "CDI YAML": Row(cdi, [CDI, yaml.dump(CDI)], (), file="spec.yaml"),
    "control request": Row(
        control_request,
        [{"type": "Clear", "device": "GPU0"}, {"type": "ReleaseNvml", "seconds": 1}],
        (),
    ),
    "NRI stream": Row(
        nri_stream,
        [nri_frame(1, nri_pb2.Call(method="Configure")) + nri_frame(2, nri_pb2.Reply())],
        (ttrpc.ProtocolError, DecodeError),
    ),
    "control reply": Row(control_reply, [STATUS], cases=20),
    "probe baseline": Row(probe_baseline, [PROBED], cases=20),
    "probe message": Row(probe_message, MESSAGES, link.Lost),
    "sysfs": Row(sysfs, [b"\n".join(ATTRIBUTES.values())], cases=20),
}


def as_bytes(seed):
    if isinstance(seed, str):
        return seed.encode()
    return seed if isinstance(seed, bytes) else msgspec.json.encode(seed)


def refusal(row, data, folder):
    """Returns the reader's message, or None if it took the input and the next step could use it."""
    (path := folder / row.file).write_bytes(data)
    try:
        use = row.read(path)
    except row.refusals as error:
        assert str(error).encode()
        return str(error)
    if use:
        use()
    return None


@pytest.fixture
def folder(tmp_path_factory):
    """Short enough for a plugin folder."""
    return tmp_path_factory.mktemp("f")


@pytest.mark.parametrize("name", READERS)
def test_a_reader_refuses_clearly_or_gives_what_can_be_used(name, folder, caplog):
    row = READERS[name]
    seeds = [as_bytes(seed) for seed in row.seeds]
    assert {refusal(row, seed, folder) for seed in seeds} == {None}
    assert not caplog.text  # as when a file is passed over
    for case in range(row.cases * int(os.environ.get("FUZZ", 1))):
        rng = random.Random(f"{name} {case}")
        data = mutated(rng, rng.choice(seeds))
        try:
            refusal(row, data, folder)
        except Exception as error:
            error.add_note(f"Case {case}, kept in {folder}: {data!r:.2000}")
            raise


DEEP = "[" * 5000 + "]" * 5000
FOUND = [
    ("pod list", f'{{"items": [{DEEP}]}}', "recursion"),
    ("node event", f'{{"object": {DEEP}}}', "recursion"),
    ("control reply", f'{{"newer": {DEEP}}}', "unreadable"),
    ("control request", f'{{"newer": {DEEP}}}', None),
    ("node event", json.dumps(yaml.safe_load(NODE_EVENT.replace('{"f:labels": {}}', "1"))), None),
    ("control reply", re.sub(r'"since": [\d.]+', '"since": 1e19', json.dumps(STATUS)), "since"),
    ("control reply", re.sub(r'"time": [\d.]+', '"time": 1e19', json.dumps(STATUS)), "time"),
    ("faults.json", FAULTS.replace('"since": 2', '"since": 1e19'), None),
    ("faults.json", FAULTS.replace('"119": 1', '"119": -1e19'), None),
    ("sysfs", b"\n".join(ATTRIBUTES.values()).replace(b"\n16\n", b"\n%d\n" % 10**400), None),
    ("sysfs", b"\n".join(ATTRIBUTES.values()).replace(b"eth0", b"eth\0"), None),
    ("kubeconfig", KUBECONFIG.replace("namespace: d", r'namespace: "\ud800"'), "context 'a'"),
    ("kubeconfig", KUBECONFIG.replace("{name: u,", r'{name: "\ud800",'), r"valid: \ud800"),
    ("kubeconfig", r'contexts: [{name: "\ud800"}]', r"valid: \ud800"),
    ("kubeconfig", KUBECONFIG.replace("user: {token: t,", "user: &x {exec: *x}, b: {"), "user 'u'"),
]


@pytest.mark.parametrize(("name", "text", "says"), FOUND, ids=[name for name, *_ in FOUND])
def test_an_input_that_once_broke_a_reader_is_refused_or_used(name, text, says, folder):
    message = refusal(READERS[name], as_bytes(text), folder)
    assert says in message if says else message is None
