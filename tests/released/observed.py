"""Uses devplugin from outside, and returns what it shows. Each scene takes an empty folder.

A scene does not judge: the recorder keeps what it returns on the release, and the tests compare.
"""

import asyncio
import fcntl
import hashlib
import json
import re
import shutil
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import yaml
from prometheus_client.parser import text_string_to_metric_families

from devplugin.strategy import Gpu, Machine
from tests.released import rig
from tests.released.rig import CONFIGS, GPU, NIC, WRITTEN, golden, printed, run, until

EVERY_KEY = CONFIGS / "every-key.yaml"
SHIFTED = 0, 1, 2, 3, 4, 5, 6, 7, 9, 8, 10  # NVML's order, once the name GPU9 has passed on
# Of these, only the type is pinned: wording, times, and what the search finds beside the winner.
_LOOSE = {
    *("detail", "warnings", "left_out", "message", "error", "config_error", "config_source"),
    *("shortfall", "problem", "set_by", "cure", "seen", "notes"),
    *("time", "since", "optimal", "runner_up", "on_idle_node"),
}
_VARIABLES = re.compile(
    "NVIDIA_(VISIBLE_DEVICES|IMEX_CHANNELS|GDS|GDRCOPY)|NCCL_IB_HCA|UCX_NET_DEVICES|PCIDEVICE_.*"
    "|NVSHMEM_HCA_LIST|DEVPLUGIN_(RDMA_DEVICES|GPU_MEMORY_MIB|GPU_MEMORY_FRACTION)"
)


def loosened(value, *also):
    """Puts types in place of the values that are not pinned."""
    if isinstance(value, list):
        return [loosened(each, *also) for each in value]
    if isinstance(value, dict):
        loose = _LOOSE.union(also)
        return {k: types(v) if k in loose else loosened(v, *also) for k, v in value.items()}
    return value


def types(value):
    if isinstance(value, dict):
        return {key: types(each) for key, each in value.items()}
    if isinstance(value, list):
        return [types(value[0])] if value else set()
    names = {str: "<string>", bool: "<boolean>", int: "<number>", float: "<number>"}
    return names.get(type(value))


# Commands that need no running plugin


def topo_and_explain(folder):
    host = rig.StandInNode(folder, rig.machine())
    (described := folder / "machine.json").write_text(run("topo", *host.flags, "-ojson").stdout)
    (rails := folder / "rails.yaml").write_text("nics: {include: [rails]}")
    plain = f"--topology={described}"
    configured = plain, f"--config={EVERY_KEY}"
    pair = "--limit=example.com/gpu=1", "--limit=example.com/driver=1"
    sizes = {}
    for name in "hgx-h100", "dgx-a100", "dgx-1", "dgx-2", "gb200", "pcie-bridged":
        built_in = printed("topo", f"--topology={name}")
        sizes[name] = [len(built_in["gpus"]), len(built_in["nics"])]
    topo = printed("topo", *configured)
    left_out = printed("topo", "--topology=hgx-h100", f"--config={rails}")["left_out"]
    staged = printed("explain", *configured, *pair, "--strategy=picky")["steps"]
    return {
        "topo": loosened(printed("topo", plain)),
        "topo, with every key": topo["levels"],
        "topo, with only rails": loosened(left_out, "reason"),
        "GPUs and NICs of the built-in machines": sizes,
        "explain": loosened(printed("explain", plain, "--gpus=2", "--nics=2", "--busy=GPU3")),
        "explain, with every stage": {
            " ".join([step["resource"], step["stage"], *step["candidates"]]) for step in staged
        },
    }


def config_commands(folder):
    (folder / "nvidia.env").write_text("MIG_STRATEGY=mixed\nDEVICE_ID_STRATEGY=index\n")
    (info := folder / "stages-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: stages\nVersion: 1\n")
    groups = "filters", "sorters", "binders"
    (info / "entry_points.txt").write_text(
        "".join(f"[devplugin.{group}]\nours = {__name__}:Stage\n" for group in groups)
    )
    stages = {"filters": ["ours"], "sorters": ["ours"], "binder": "ours"}
    (folder / "stages.yaml").write_text(json.dumps({"strategies": {"ours": stages}}))
    with mock.patch.object(sys, "path", [*sys.path, str(folder)]):
        with_stages = run("config", "check", folder / "stages.yaml")
    return {
        "check, with every key": run("config", "check", EVERY_KEY).exit_code,
        "check, with stages from entry points": with_stages.exit_code,
        "import": yaml.safe_load(run("config", "import", folder / "nvidia.env").stdout),
    }


class Stage:
    keep = key = bind = print


def doctor_flags(folder):
    host = rig.StandInNode(folder, rig.machine(gpus=2))
    (host.roots.dev / "infiniband/uverbs0").unlink()
    (boot_id := folder / "proc/sys/kernel/random/boot_id").parent.mkdir(parents=True)
    boot_id.write_text("this-boot\n")
    places = f"--proc-root={folder / 'proc'}", "--kubelet-dir=/nonexistent", f"--state-dir={folder}"
    return ["doctor", "--cuda=none", *host.flags, *places]


def doctor(folder):
    flags = doctor_flags(folder)
    fresh = printed(*flags)
    checks = {check["id"]: check for check in fresh.pop("checks")}
    shutil.copy(WRITTEN / "doctor.json", folder)
    (folder / "dev/infiniband/uverbs0").touch()  # so that only the kept report has the fault
    kept = run(*flags, "--once-per-boot", "-o", "json")
    written = json.loads((WRITTEN / "doctor.json").read_text())["report"]
    return {
        "report": loosened(fresh),
        "checks": set(checks),
        "a check that fails": loosened(checks["rdma.device-nodes"]),
        "lost from doctor.json": list(missing(written, json.loads(kept.stdout))),
        "exit code from doctor.json": kept.exit_code,
    }


def missing(released, today, path="$"):
    """Yields what `today` has lost or changed. It may add keys, and members of a set."""
    if isinstance(released, dict) and isinstance(today, dict):
        for key, value in released.items():
            if key in today:
                yield from missing(value, today[key], f"{path} > {key}")
            else:
                yield f"{path} > {key}: is gone"
    elif isinstance(released, list) and isinstance(today, set):
        if lost := [each for each in released if each not in today]:
            yield f"{path}: {lost} is not in {sorted(today)}"
    elif isinstance(released, list) and isinstance(today, list) and len(released) == len(today):
        for place, pair in enumerate(zip(released, today, strict=True)):
            yield from missing(*pair, f"{path} > {place}")
    elif released != today or isinstance(released, bool) != isinstance(today, bool):
        yield f"{path}: was {released!r}, is {today!r}"


# The plugin


async def plugin(folder):
    async with rig.node(folder) as node:
        node.api.label_node({})
        node.configure("version: 1")
        _write_gpu_specs(node.root / "cdi")
        flags = "--expose-pod-names", "--publish-report", "--publish-labels"
        async with node.serving(*flags, "--topology-manager-policy=best-effort"):
            seen = {}
            for name, case in yaml.safe_load((CONFIGS / "handovers.yaml").read_text()).items():
                text = json.dumps(case["config"]) if "config" in case else EVERY_KEY.read_text()
                seen[name] = await _handover(node, text, case["pods"])
                if name == "cdi-cri":
                    files = [node.root / "cdi/devplugin-rdma.json", *node.root.glob("devinfo/*")]
                    seen["host files"] = {f.name: json.loads(f.read_text()) for f in files}
            seen |= await _in_service(node)
        async with node.serving("--shadow", f"--topology={WRITTEN / 'state/machine.json'}"):
            await node.status(lambda status: status["shadow"], "the running pod")
            compared = (await node.printed_status())["shadow"]
            metric = (await _monitoring(node.http))["devplugin_shadow_containers"]
        return seen | {"shadow": loosened(compared, "would_choose", "would_get"), "metric": metric}


def _write_gpu_specs(folder):
    """Only the first GPU has one, so `no_cdi_spec` on the others shows that they have been read."""
    ours = {"gpu": "GPU-0", "gds": "all", "gdrcopy": "all", "imex-channel": "0"}
    kinds = {f"k8s.device-plugin.nvidia.com/{kind}": name for kind, name in ours.items()}
    for number, (kind, name) in enumerate((kinds | {"example.com/gpu": "0"}).items()):
        devices = [{"name": name, "containerEdits": {"env": ["A=1"]}}]
        spec = {"cdiVersion": "0.5.0", "kind": kind, "devices": devices}
        (folder / f"{number}.json").write_text(json.dumps(spec))


async def _handover(node, config, pods):
    wanted = {resource for wants in pods for resource in wants}

    def is_in_force(status):
        reasons = {_reason(device) for device in status["devices"]}
        return (
            wanted <= {resource["name"] for resource in status["resources"]}
            and ("no_cdi_spec" in reasons) == ("cdi-" in config)
            and "held_elsewhere" not in reasons
        )

    node.configure(config)
    lists = await node.listed(await node.status(is_in_force, f"{wanted} to be offered"))
    seen = {"resources": sorted(lists)}
    for resource, devices in lists.items():
        words = (f"{each.id}@{','.join(map(str, each.numa_nodes))}" for each in devices)
        seen[f"IDs and NUMA nodes of {resource}"] = sorted(words)
    for wants in pods:
        for resource, answer in (await node.answers(wants)).items():
            seen[f"Allocate of {resource}"] = _answer(answer)
    return seen


def _answer(answer):
    """One list, as a container must get no more devices than it did. New variables are let by."""
    env = answer.pop("envs", {})
    lines = [f"env {name}={value}" for name, value in env.items() if _VARIABLES.fullmatch(name)]
    lines += [f"annotation {k}={v}" for k, v in answer.pop("annotations", {}).items()]
    for field, records in answer.items():
        lines += [" ".join([field, *map(str, record.values())]) for record in records]
    return sorted(lines)


def _reason(device):
    return device["condition"] and device["condition"]["reason"]


async def _in_service(node):
    """With every key set, a pod arrives and GPUs fail."""
    wants = {"example.com/gpu": 1, "example.com/near": 1}
    got = await node.kubelet.admit(rig.pod_spec("job", wants, strategy="lowest"), [*wants])
    for index, xid in enumerate((119, 9999, 13, 31)):
        node.host.xid(index, xid)
    await node.status(lambda s: _reason(s["devices"][3]), "Xid 31 to take its GPU out")
    await until(lambda: 3 in node.report().get("unhealthy", ()), "the report")
    await until(lambda: node.metadata("labels"), "the labels")
    status = await node.printed_status()
    status["decisions"] = [each for each in status["decisions"] if each["pod"] == "default/job"]
    seen = {
        "NICs near the pod's GPU": got["main"].env["DEVPLUGIN_RDMA_DEVICES"],
        "status": loosened(status),
        "report": node.report(),
        "labels": set(node.metadata("labels")),
        "HTTP": await _monitoring(node.http),
    }
    for request, has_effect in (
        ('{"type":"Clear","device":"GPU3"}', lambda status: status["devices"][3]["healthy"]),
        ('{"type":"Clear","device":"GPU99"}', bool),
        ('{"type":"ReleaseNvml","seconds":60.0}', lambda status: status["nvml"] == "released"),
        ('{"type":"ResumeNvml"}', lambda status: status["nvml"] == "running"),
    ):
        seen[request] = loosened(await node.ask(request.encode()))
        await node.status(has_effect, f"the effect of {request}")
    return seen


async def _monitoring(http):
    seen = {path: (await http.get(path)).status_code for path in ("/healthz", "/readyz")}
    for family in text_string_to_metric_families((await http.get("/metrics")).text):
        if family.name.startswith("devplugin_") and not family.name.endswith("_created"):
            labels = {f"label {name}" for sample in family.samples for name in sample.labels}
            seen[family.name] = {family.type, *labels}
    return seen


async def upgrade(folder):
    """Starts on the state folder that the release left. `record.py` says how that came about."""
    async with rig.node(folder, gpus=11) as node:
        state = node.root / "state"
        shutil.copytree(WRITTEN / "state", state)
        for file in state.glob("*.json"):
            text = file.read_text().replace("this-boot", rig.BOOT_ID.read_text().strip())
            file.write_text(re.sub(r'"until":0', f'"until":{time.time() + 600}', text))
        node.configure("version: 1")
        node.configure("not: valid", "lab")
        node.host.remove_nic(node.host.machine.nics[1])
        node.host.list_gpus(SHIFTED)
        for name, uid, resource in ("old", "old", GPU), ("reborn", "another", NIC):
            await node.kubelet.admit(rig.pod_spec(name, {}, uid=uid))
            spec = rig.pod_spec(name, {resource: 1}, True, uid=uid, awaiting_admission=False)
            node.api.put(spec)
        [lock] = state.glob("publishers/*")
        with lock.open() as older:
            fcntl.flock(older, fcntl.LOCK_EX)
            async with node.serving("--publish-report", "--topology-manager-policy=none"):
                return await _after_the_upgrade(node, lock)


async def _after_the_upgrade(node, lock):
    def health(status):
        return {d["id"]: [d["healthy"], _reason(d), *d["holders"]] for d in status["devices"]}

    unlabelled = await node.status()
    node.api.label_node({"devplugin/config": "lab"})
    shape = (await until(node.report, "the report"))["shape"]
    status = await node.status()
    await node.listed(status)
    assert status["nvml"] == "released", "release.json is not honoured"
    offered = [resource["name"] for resource in unlabelled["resources"]]
    assert "nvidia.com/mig-1g.10gb" in offered, "last-good-config.json or machine.json is not read"
    [answer] = (await node.answers({"nvidia.com/mig-1g.10gb": 1})).values()
    seen = {
        "last-good-config.json": offered,
        "faults.json, grants.json and machine.json": health(status),
        "faults.json, time of an Xid": status["devices"][0]["condition"]["since"],
        "machine.json, in the report": {k: shape[k] for k in ("gpus", "distances", "nvlinks")},
        "machine.json, in Allocate": _answer(answer),
    }
    written = WRITTEN / "state/machine.json"
    topo = await asyncio.to_thread(printed, "topo", f"--topology={written}")
    machine = {k: v for k, v in json.loads(written.read_text()).items() if v}
    seen["machine.json, lost in topo"] = list(missing(machine, topo))
    younger = [p for p in lock.parent.glob("[0-9]" * 9 + ".????????") if p > lock]
    seen["publishers, locked files that stop the release"] = sum(map(_is_locked, younger))

    await node.ask(b'{"type":"ResumeNvml"}')
    node.configure("health: {holdDownSeconds: 0, cordon: [GPU9]}\ngpus: {resource: a.b/c}", "lab")

    def has_settled(status):
        polled = status["nvml"] == "running" and not any(map(_reason, status["devices"][4:8]))
        return polled and status["resources"][0]["name"] == "a.b/c"

    status = await node.status(has_settled, "NVML and the new config")
    return seen | {"after a reset of the GPUs and a change of mode": health(status)}


def _is_locked(path):
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def operator_commands(folder):
    """Against a control socket that answers as the release did."""
    reply, seen = (WRITTEN / "status-reply.json").read_bytes(), {}

    def answer():
        with listener.accept()[0] as connection, connection.makefile("rb") as lines:
            request = lines.readline()
            connection.sendall(
                reply if b"GetStatus" in request else b'{"error":null,"message":"ok","status":null}'
            )
        return json.loads(request)

    with rig.short_folder() as state, socket.socket(socket.AF_UNIX) as listener:
        listener.settimeout(20)
        listener.bind(str(state / "control.sock"))
        listener.listen()
        for command in "clear GPU3", "nvml release --for=60", "nvml resume", "status -o json":
            with ThreadPoolExecutor(1) as thread:
                request = thread.submit(answer)
                output = run(*command.split(), f"--state-dir={state}").stdout
            seen[command] = {"sends": request.result()}
            if "status" in command:
                lost = missing(json.loads(reply)["status"], json.loads(output))
                seen[command]["loses"] = list(lost)
            else:
                seen[command]["prints"] = output.strip()
    return seen


# The cluster


async def scheduling(folder):
    """On the reports that the release published."""
    reports = {
        "plain": (WRITTEN / "report.json").read_text(),
        "every-key": json.dumps(golden("plugin")["report"]),
        "silent": None,
    }
    own = {"example.com/gpu": 1, "example.com/own": 1}
    pods = {
        "2 GPUs, 2 NICs": rig.pod_manifest("a", 2, 2),
        "3 GPUs, nvlink": rig.pod_manifest("b", 3, require="nvlink"),
        "5 GPUs, same-numa": rig.pod_manifest("c", 5, require="same-numa"),
        "1 GPU, 1 NIC, gpudirect": rig.pod_manifest("d", 1, 1, require="gpudirect"),
        "1 GPU, no NIC, gpudirect": rig.pod_manifest("h", 1, require="gpudirect"),
        "a GPU and a NIC of every-key": rig.pod_manifest("e", limits=own),
        "2 GPUs of every-key": rig.pod_manifest("f", limits={"example.com/gpu": 2}),
        "2 slices of every-key": rig.pod_manifest("g", limits={"nvidia.com/mig-1g.10gb.shared": 2}),
    }
    async with rig.cluster() as cluster:
        for name, report in reports.items():
            cluster.put(rig.node_manifest(name, report, {"topology.kubernetes.io/zone": "a"}))
        limits, long_ago = {"example.com/gpu": 1}, "2000-01-01T00:00:00Z"
        cluster.put(rig.pod_manifest("job", node="every-key", started=long_ago, limits=limits))
        kubeconfig = f"--kubeconfig={cluster.kubeconfig}"
        nodes = await asyncio.to_thread(printed, "nodes", kubeconfig, "--gpus=2", "--nics=2")
        seen = {"nodes": loosened(nodes, "reason", "score")}
        async with rig.started("scheduler", kubeconfig) as (_, http):
            for title, pod in pods.items():
                call = {"Pod": pod, "Nodes": None, "NodeNames": [*reports]}
                answer = (await http.post("/filter", json=call)).json()
                seen[title] = loosened(answer, "FailedAndUnresolvableNodes")
            call["Pod"] = pods["2 GPUs, 2 NICs"]
            scores = (await http.post("/prioritize", json=call)).json()
            return seen | {"scores": loosened(scores, "Score"), "HTTP": await _monitoring(http)}


# The probe

_ADDRESS = (
    '{"lid":7,"gid":"fe80:0000:0000:0000:0000:0000:0000:0001","mtu":5,"queue_pairs":[2,3,4,5],'
    f'"rkey":9,"start":4096,"size":65536,"mark":"{"A" * 43}="}}'
)
_OBSTACLE = '{"reason":"why","cure":"how","skipped":true}'
_LIMIT = '{"gbps":50.0,"set_by":"its cable"}'
_PEER_SAYS = (
    f'{{"type":"Ready","rails":{{"rail0":{{"link_layer":"infiniband","limit":{_LIMIT},'
    f'"obstacle":null}},"rail1":{{"link_layer":null,"limit":null,"obstacle":{_OBSTACLE}}}}}}}',
    f'{{"type":"Step","obstacle":null,"address":{_ADDRESS}}}',
    "",  # a heartbeat
    f'{{"type":"Step","obstacle":{_OBSTACLE},"address":null}}',
    '{"type":"Row","results":[{"test":"rail","subject":["rail0"],"source":"PEER","target":"SELF",'
    f'"status":"pass","gbps":48.5,"latency_us":2.5,"limit":{_LIMIT},"baseline_gbps":49.0,'
    '"via":"dma-buf","reason":"why","cure":"how"}]}',
)
_CHILD_MESSAGES = (
    '{"type":"Open","nic":"n","port":1,"gid_index":3,"size":65536,"cpus":[2],"traffic_class":4,'
    '"gpu":"g"}',
    f'{{"type":"Connect","end":1,"to":{_ADDRESS}}}',
    '{"type":"Write","end":1,"seconds":0.5}',
    '{"type":"Verify","end":1}',
    '{"type":"Close"}',
    '{"type":"StartCuda","gpu":"g"}',
    '{"type":"Copy","source":"a","target":"b"}',
    f'{{"obstacle":{_OBSTACLE},"address":{_ADDRESS},"via":"v","gbps":1.5,"latency_us":2.5}}',
)


def probe_flags(folder):
    ids = [f"GPU-00000000-0000-0000-0000-00000000000{n}" for n in range(2)]
    gpus = [Gpu(id=id_, name=f"GPU{n}", index=n, minor=n) for n, id_ in enumerate(ids)]
    machine = Machine.build(gpus, rig.machine().nics[:2], nvlinks=lambda a, b: 18)
    host = rig.StandInNode(folder, machine)
    cuda = rig.StandInCuda(host.library.parent, machine)
    places = [f"--{name}={folder / 'none'}" for name in ("kubelet-dir", "state-dir", "proc-root")]
    return cuda, ids, ["probe", "--tests=nvlink", "--timeout=20", *host.flags, *places]


def probe(folder):
    """With the release's baseline, which one copy now falls short of, and a peer of the release."""
    cuda, ids, flags = probe_flags(folder)
    cuda.copy_at(*ids, 2600)
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        ports = {"PEER": listener.getsockname()[1], "SELF": rig.free_port()}
        hosts = {role: f"127.0.0.1:{port}" for role, port in ports.items()}
        roster = " ".join(f"127.0.0.1:{port}" for port in sorted(ports.values()))
        names = hosts | {"ROSTER": hashlib.sha256(roster.encode()).hexdigest()}
        heard = thread.submit(_be_the_peer, listener, ports["SELF"], names)
        result = run(
            *(*flags, "-o", "json", f"--baseline={WRITTEN / 'baseline.json'}", "--wait=20"),
            *(f"--self={hosts['SELF']}", f"--peers={hosts['PEER']}", "--rails=nic_0,nic_1"),
        )

    def anonymous(text):
        for role, name in names.items():
            text = text.replace(f'"{name}"', f'"{role}"')
        return json.loads(text, parse_float=lambda figure: round(float(figure), 1))

    report = anonymous(result.stdout)
    return {
        "exit code": result.exit_code,
        "report": loosened(report | {"hosts": sorted(report["hosts"])}, "reason"),
        "says to a peer": loosened([*map(anonymous, heard.result())], "reason"),
        "says to its child": [json.loads(rig.through_the_probes_codec(m)) for m in _CHILD_MESSAGES],
    }


def _be_the_peer(listener, port, names):
    """Returns the lines that it heard. Each host speaks on the connection that it made."""

    def say(connection, line):
        connection.sendall(re.sub("|".join(names), lambda m: names[m[0]], line).encode() + b"\n")

    listener.settimeout(20)
    with listener.accept()[0] as inward, socket.create_connection(("127.0.0.1", port), 20) as out:
        inward.settimeout(20)
        with inward.makefile() as said, out.makefile() as answered:
            say(out, '{"type":"Hello","protocol":1,"host":"PEER","roster":"ROSTER"}')
            heard = [said.readline(), answered.readline()]
            say(inward, '{"type":"Welcome","agreed":true}')
            for line in _PEER_SAYS:
                say(out, line)
            return heard + [line for line in said if line.strip()]
