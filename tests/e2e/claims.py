"""ResourceClaims, the pods that use them, and the slices that they are allocated from."""

import itertools
import json
from pathlib import Path

from tests.e2e.cluster import until
from tests.e2e.pods import GPU, NIC, STAY, container

CLASSES = {GPU: "devplugin-nvidia-com-gpu", NIC: "devplugin-rdma-hca"}
REPORT = 'echo "$DEVPLUGIN_GPUS,$DEVPLUGIN_RDMA_DEVICES"'

_numbers = itertools.count()


def claim(gpus=0, nics=0, shared=False, parameters=None):
    """A template, or a claim of its own that pods can share."""
    counts = {"gpus": (CLASSES[GPU], gpus), "nics": (CLASSES[NIC], nics)}
    requests = [
        {"name": name, "exactly": {"deviceClassName": of, "count": count}}
        for name, (of, count) in counts.items()
        if count
    ]
    config = [{"opaque": {"driver": "devplugin", "parameters": parameters}}] if parameters else []
    spec = {"devices": {"requests": requests, "config": config}}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim" if shared else "ResourceClaimTemplate",
        "metadata": {"name": f"claim-{next(_numbers)}"},
        "spec": spec if shared else {"spec": spec},
    }


def user(*claims, name="main", script=f"{REPORT}; {STAY}"):
    """A container with these claims."""
    uses = [{"name": each["metadata"]["name"]} for each in claims]
    return container(name, script=script) | {"resources": {"claims": uses}}


def of_pod(*claims):
    """The `resourceClaims` of a pod's spec."""
    keys = {"ResourceClaim": "resourceClaimName"}
    names = (
        (c["metadata"]["name"], keys.get(c["kind"], "resourceClaimTemplateName")) for c in claims
    )
    return [{"name": name, key: name} for name, key in names]


def slots(cluster):
    """How many are published of each resource."""
    slices = cluster.get("resourceslices", "--field-selector=spec.driver=devplugin")["items"]
    of = [d["attributes"]["resource"]["string"] for s in slices for d in s["spec"]["devices"]]
    return {resource: of.count(resource) for resource in of}


def wait_for_slots(cluster, counts):
    until(lambda: slots(cluster) == counts, f"slices with {counts}")


def asked_for():
    """Inside the lab: the claims that the kubelet has asked to have prepared, and not released."""
    checkpoint = Path("/var/lib/kubelet/dra_manager_state")
    if not checkpoint.exists():
        return []
    return json.loads(json.loads(checkpoint.read_text())["Data"]).get("ClaimInfoStateList") or []
