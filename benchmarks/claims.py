"""Grades placements through DRA, under a real scheduler and kubelet. As root, with no other plugin:

    tests/e2e/cluster.sh up
    tests/e2e/cluster.sh enter .venv/bin/python -m benchmarks.claims [MACHINE...]
    tests/e2e/cluster.sh down

It exits 1 if any pod could have had better devices, or one was given devices that were not free.
"""

import argparse
import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks import table
from benchmarks.placement import grade
from devplugin.cli.inputs import described
from tests.e2e.claims import CLASSES, asked_for, claim, of_pod, user, wait_for_slots
from tests.e2e.cluster import Cluster, until
from tests.e2e.pods import GPU, NIC


class Rig:
    """The plugin on the lab's node, and the devices that each live pod saw in its environment."""

    def __init__(self, cluster, machine, process, log):
        self.cluster, self.machine, self.process, self.log = cluster, machine, process, log
        self.live = {}

    def free(self):
        return frozenset(self.machine.devices).difference(*self.live.values())

    def fits(self, *sizes):
        kinds, free = (self.machine.gpus, self.machine.nics), self.free()
        wanted = map(sum, zip(*sizes, strict=True))
        return all(sum(d.id in free for d in k) >= n for k, n in zip(kinds, wanted, strict=True))

    def start(self, *sizes):
        """Yields what each pod found free, asked for and got, in the order of their placement.

        The plugin is frozen until the kubelet has called for them all, so the calls overlap.
        """
        pods = {each["metadata"]["name"]: (each, size) for size in sizes for each in [claim(*size)]}
        self.process.send_signal(signal.SIGSTOP)
        self.cluster.create(*(o for each, _ in pods.values() for o in (each, self._pod(each))))
        until(lambda: len(asked_for()) == len(self.live) + len(pods), "the kubelet's calls")
        self.process.send_signal(signal.SIGCONT)
        seen = {name: self._seen(name) for name in pods}
        for name in sorted(pods, key=lambda name: self.log.read_text().index(f"/{name}/main: ")):
            assert seen[name] <= self.free(), f"{name} got a device that was not free"
            yield self.free(), *pods[name][1], seen[name]
            self.live[name] = seen[name]

    def delete(self, *names):
        if names:
            self.cluster.kubectl("delete", "pods,resourceclaimtemplates", *names, "--wait=false")
        self.live = {name: ids for name, ids in self.live.items() if name not in names}
        until(lambda: len(asked_for()) == len(self.live), "the claims to be unprepared")
        until(
            lambda: len(self.cluster.get("resourceclaims")["items"]) == len(self.live), "their end"
        )

    def _seen(self, name):
        line = until(lambda: self.cluster.kubectl("logs", name).strip(), f"{name} to report")
        return {self.machine.find(each).id for each in line.split(",") if each}

    def _pod(self, template):
        spec = {
            "containers": [user(template) | {"image": self.cluster.image}],
            "resourceClaims": of_pod(template),
            "terminationGracePeriodSeconds": 0,
        }
        return {"apiVersion": "v1", "kind": "Pod", "metadata": template["metadata"], "spec": spec}


@contextlib.contextmanager
def serving(cluster, source):
    machine = described(source).machine
    with tempfile.TemporaryDirectory() as state, (log := Path(state, "log")).open("w") as stderr:
        command = sys.executable, "-m", "devplugin", "serve", "--api=dra", f"--topology={source}"
        flags = f"--state-dir={state}", f"--kubeconfig={cluster.kubeconfig}", "--node-name=lab"
        with subprocess.Popen([*command, *flags], stderr=stderr) as process:
            try:
                until(lambda: "DRA: registered" in log.read_text(), "the driver")
                wait_for_slots(cluster, {GPU: len(machine.gpus), NIC: len(machine.nics)})
                yield (rig := Rig(cluster, machine, process, log))
                rig.delete(*rig.live)
            finally:
                process.send_signal(signal.SIGCONT)
                process.terminate()


def churn(rig, rng, pods, burst):
    """Pods come, up to `burst` at once, and go at random. Yields as `Rig.start` does."""
    machine = rig.machine
    while pods > 0:
        sizes = []
        for _ in range(min(burst, pods)):
            gpus = rng.choice([n for n in (1, 1, 1, 2, 2, 3, 4, 6, 8) if n <= len(machine.gpus)])
            size = gpus, min(rng.choice([0, 1, gpus, gpus, gpus + 1]), len(machine.nics))
            totals = (sum(each) for each in zip(*sizes, size, strict=True))
            if all(n <= len(k) for n, k in zip(totals, (machine.gpus, machine.nics), strict=True)):
                sizes.append(size)
        leaving, staying = [], rig.live
        while rig.live and (rng.random() < 0.2 or not rig.fits(*sizes)):
            leaving.append(rng.choice(sorted(rig.live)))
            rig.live = {name: ids for name, ids in staying.items() if name not in leaving}
        rig.delete(*leaving)
        yield from rig.start(*sizes)
        pods -= len(sizes)


@contextlib.contextmanager
def device_classes(cluster):
    for resource, name in CLASSES.items():
        selector = {
            "cel": {"expression": f'device.attributes["devplugin"].resource == "{resource}"'}
        }
        kind = {"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass"}
        cluster.create(kind | {"metadata": {"name": name}, "spec": {"selectors": [selector]}})
    try:
        yield
    finally:
        cluster.kubectl("delete", "deviceclasses", *CLASSES.values())


def main(machines, pods, seed):
    if socket.gethostname() != "lab":
        return "run this through `tests/e2e/cluster.sh enter`"
    cluster = Cluster(Path(os.environ["KUBECONFIG"]), "default", "lab", "lab.invalid/pause:1")
    beaten = 0
    table.header("Machine", "Pods come", "Unbeaten", "GPUDirect pairs")
    with device_classes(cluster):
        for source in machines:
            with serving(cluster, source) as rig:
                for how, burst in ("one by one", 1), ("in bursts", 6):
                    placed = churn(rig, random.Random(f"{seed} {how}"), pods, burst)
                    tally = sum((grade(rig.machine, *each) for each in placed), Counter())
                    beaten += tally["pods"] - tally["unbeaten"]
                    table.row(
                        *(f"`{Path(source).stem}`", how, f"{tally['unbeaten']}/{tally['pods']}"),
                        f"{tally['pairs']}/{tally['possible_pairs']}",
                    )
    return f"{beaten} pods were beaten" if beaten else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["hgx-h100", "dgx-a100", "dgx-1"]
    parser.add_argument("machines", nargs="*", default=default, help="built-in names, or files")
    parser.add_argument("--pods", type=int, default=60, help="for each machine and way of coming")
    parser.add_argument("--seed", type=int, default=1)
    sys.exit(main(**vars(parser.parse_args())))
