"""Makes `golden/` from a checkout of the release, which is commit 5a7a351.

    git worktree add ../release 5a7a351
    .venv/bin/python tests/released/record.py ../release

The release first writes its own files into `golden/written/`. Then each scene of
`test_released.py` is played on the release, and what it shows becomes `golden/<scene>.yaml`.
Boot IDs, times and temporary folders are replaced, so a second run makes the same files.

The scenes import the release's simulator and `tests/support` through `rig.py`. If those have moved
since, run this script from the last commit that changed `golden/`.
"""

import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import yaml

RELEASE = Path(sys.argv[1]).resolve()
sys.path[:1] = str(RELEASE), str(Path(__file__).resolve().parents[2])
os.environ["PYTHONPATH"] = str(RELEASE)

import devplugin  # noqa: E402
from tests.released import observed, rig  # noqa: E402
from tests.released.rig import GOLDEN, GPU, NIC, WRITTEN  # noqa: E402
from tests.released.test_released import SCENES, play  # noqa: E402

LAB = """
gpus: {mig: mixed, handover: {ids: index, deviceSpecs: true}}
nics:
  pools: [{include: [{name: [nic_0]}]}]
  accompany: {enabled: true, exclude: [{name: [nic_0]}]}
health: {holdDownSeconds: 0, cordon: [GPU9]}
"""
# Keys of the stand-in NVML, each starting with its GPU's index.
FAULTS = {
    "0.ecc": 1,
    "1.recovery_action": 1,
    "2.ecc": 1,
    "fault.3.*": 15,
    "fault.4.*": 999,
    "5.remap_failed": 1,
    "6.recovery_action": 2,
    "9.fabric_state": 2,
    "7.remap_pending": 1,
    "7.recovery_action": None,
}


class Dumper(yaml.SafeDumper):
    """Writes a set as a sorted list, and a short list on one line."""

    def represent_data(self, data):
        if not isinstance(data, set | list):
            return super().represent_data(data)
        items = sorted(data) if isinstance(data, set) else data
        is_short = len(str(items)) < 110 or all(len(str(item)) < 16 for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, is_short)

    def ignore_aliases(self, data):
        return True


def keep(name, text, folder):
    text = text.replace(str(folder), "/host").replace(rig.BOOT_ID.read_text().strip(), "this-boot")
    text = re.sub(r'"until":[\d.]+', '"until":0', text)
    text = re.sub(r"\b\d{10}\.\d+", "1700000000.5", text)
    text = re.sub(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d", "2000-01-01T00:00:00", text)
    (WRITTEN / name).parent.mkdir(parents=True, exist_ok=True)
    (WRITTEN / name).write_text(text)


async def write_state(folder):
    """A node on the config `lab`. Ten GPUs have ten faults, and two init containers have run."""
    async with rig.node(folder, gpus=11) as node:
        node.api.label_node({"devplugin/config": "lab"})
        node.configure(LAB, "lab")
        async with node.serving("--publish-report"):
            await node.kubelet.wait_for(GPU)
            node.host.list_gpus(observed.SHIFTED)
            await node.status(lambda status: status["devices"][8]["name"] == "GPU9")
            for index, xid in (0, 119), (1, 119), (2, 94), (3, 119):
                node.host.xid(index, xid)
            await node.status(lambda status: not status["devices"][3]["healthy"])
            node.host.set_nvml(FAULTS)
            status = await node.status(lambda s: all(d["condition"] for d in s["devices"][:10]))
            await node.listed(status)
            # With stale readings, only their histories tell that these two await a reset.
            node.host.set_nvml({"fault.0.*": 999, "fault.1.*": 999})
            faults = node.root / "state/faults.json"
            await rig.until(lambda: faults.read_text().count('"error":"') == 3, "the readings")
            for name, resource in ("old", GPU), ("reborn", NIC):
                await node.kubelet.admit(rig.pod_spec(name, {resource: 1}, in_init=True))
            await rig.until(node.report, "the report")
            await node.ask(b'{"type":"ReleaseNvml","seconds":600}')
            reply = await node.ask(b'{"type":"GetStatus"}')
        keep("status-reply.json", json.dumps(reply, separators=(",", ":")), node.root)
        for file in node.root.glob("state/*.json"):
            keep(f"state/{file.name}", file.read_text(), node.root)
        [lock] = node.root.glob("state/publishers/*")
        keep(f"state/publishers/{lock.stem}.{'0' * len(lock.suffix[1:])}", "", node.root)


async def write_report(folder):
    async with rig.node(folder) as node:
        node.api.label_node({})
        node.configure("version: 1")
        async with node.serving("--publish-report"):
            await rig.until(node.report, "the report")
        keep("report.json", node.metadata("annotations")["devplugin/report"], folder)


def write_doctors_report(folder):
    rig.run(*observed.doctor_flags(folder), "--once-per-boot")
    keep("doctor.json", (folder / "doctor.json").read_text(), folder)


def write_baseline(folder):
    *_, flags = observed.probe_flags(folder)
    rig.run(*flags, f"--save={folder / 'baseline.json'}")
    keep("baseline.json", (folder / "baseline.json").read_text(), folder)


def main():
    assert Path(devplugin.__file__).is_relative_to(RELEASE), devplugin.__file__
    shutil.rmtree(GOLDEN, ignore_errors=True)
    writers = write_state, write_report, write_doctors_report, write_baseline
    for scene in *writers, *SCENES:
        with tempfile.TemporaryDirectory() as folder:
            seen = play(scene, Path(folder))
        if scene in SCENES:
            text = yaml.dump(
                seen, Dumper=Dumper, default_flow_style=None, sort_keys=False, width=999
            )
            (GOLDEN / f"{scene.__name__}.yaml").write_text(text)


if __name__ == "__main__":
    main()
