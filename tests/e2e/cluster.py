"""kubectl and helm, bound to one kubeconfig, one namespace and one node."""

import json
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

PATIENCE_SECONDS = 120


class Refused(Exception):
    """A command failed."""


def until(condition, what):
    """The first true value of `condition`. It may be refused meanwhile, as by a kubelet at rest."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            if last := condition():
                return last
        except Refused as error:
            last = error
        assert time.monotonic() < deadline, f"gave up waiting for {what}: {last}"
        time.sleep(0.1)


def run(*argv, stdin=""):
    done = subprocess.run(
        argv, input=stdin, text=True, capture_output=True, timeout=PATIENCE_SECONDS
    )
    if done.returncode:
        raise Refused(f"{' '.join(map(str, argv))}: {done.stderr.strip()}")
    return done.stdout


@dataclass(frozen=True)
class Cluster:
    kubeconfig: Path
    namespace: str
    node: str
    image: str

    def kubectl(self, *args, stdin="", namespaced=True):
        where = ["--namespace", self.namespace] if namespaced else []
        return run("kubectl", "--kubeconfig", self.kubeconfig, *where, *args, stdin=stdin)

    def helm(self, *args, stdin=""):
        where = "--kubeconfig", self.kubeconfig, "--namespace", self.namespace
        return run("helm", *where, *args, stdin=stdin)

    def get(self, *args):
        return json.loads(self.kubectl("get", *args, "--output=json"))

    def create(self, *objects):
        manifest = {"apiVersion": "v1", "kind": "List", "items": objects}
        self.kubectl("create", "--validate=false", "--filename=-", stdin=json.dumps(manifest))

    def patch(self, kind, name, change):
        self.kubectl("patch", kind, name, "--type=merge", "--patch", json.dumps(change))

    def node_status(self):
        return self.get("node", self.node)["status"]


def condition(status, kind):
    """One of the conditions in a node's or a pod's status; empty if it is not there yet."""
    return next((c for c in status.get("conditions", ()) if c["type"] == kind), {})
