"""Checks of what the plugin needs of the kubelet, the API server, the runtime and its config."""

from fnmatch import fnmatchcase

from devplugin.tools.doctor.checks.gpus import NO_NVML
from devplugin.tools.doctor.facts import Facts, need
from devplugin.tools.doctor.report import Findings, NotApplicable, Skip, fail, ok, warn
from devplugin.topology.overlay import FLAT

_WITHOUT = {  # what is lost without access to each resource
    "pods": "the plugin must guess what else a container wants",
    "nodes": "the label devplugin/config is not seen",
    "events": "faults are not reported as Events",
    "configmaps": "edits of the config arrive late",
}
_HAVE_OWN_CHECKS = (*NO_NVML, FLAT, "uverbs", "rdma_cm", "gpus.handover.imex")


def socket(facts: Facts) -> Findings:
    if not need(facts.plugin_folder).kubelet_listens:
        cure = "start the kubelet, or check --kubelet-dir"
        yield fail("nothing listens on device-plugins/kubelet.sock", cure)
    yield ok("the kubelet takes registrations")


def pod_resources(facts: Facts) -> Findings:
    holders = need(facts.holders)
    if holders.error == "throttled":
        cure = "find the agent that polls it over 100 times a second"
        yield warn("PodResources refuses calls as over its rate limit", cure)
    elif holders.error:
        cure = "check that pod-resources/ under --kubelet-dir is that of the kubelet's --root-dir"
        yield fail(f"PodResources gives no list ({holders.error})", cure)
    yield ok(f"PodResources lists {holders.pods} pods")


def permissions(facts: Facts) -> Findings:
    for (resource, verb), allowed in need(facts.permissions).items():
        if not allowed:
            say = fail if resource == "pods" else warn
            seen = f"not allowed on {resource}, so {_WITHOUT[resource]}"
            yield say(seen, "apply the chart's roles and their bindings", verb)
    yield ok("these credentials may do what the plugin needs, publishing aside")


def nri(facts: Facts) -> Findings:
    if (status := need(facts.nri)) is None:
        raise NotApplicable("the plugin is not up, or does not use NRI")
    if status.trouble:
        seen, _, cure = status.trouble.rpartition("; ")
        yield warn(seen, cure)
    yield ok(f"the plugin is connected to {status.runtime}")


def rivals(facts: Facts) -> Findings:
    """Looks for another plugin with one of our resource names.

    The kubelet does not tell who registered a resource, so this goes by socket names and by the IDs
    in its checkpoint.
    """
    folder, ours = need(facts.plugin_folder), facts.resources.advertised
    if not ours:
        raise NotApplicable("no resource is offered")
    cure = "stop that plugin on this node, or give one of the two another resource name"
    for resource, advertised in ours.items():
        patterns = _socket_names(resource)
        named = sorted(s for s in folder.other_sockets if any(fnmatchcase(s, p) for p in patterns))
        registered = folder.registered.get(resource)
        if named:
            say = fail if resource in folder.served else warn
            yield say(f"another plugin serves it, at {named[0]}", cure, resource)
        elif registered and registered.isdisjoint(advertised.entries):
            yield warn("the kubelet has it with none of this config's IDs", cure, resource)
    yield ok("there is no sign of another plugin with our resource names")


def _socket_names(resource: str) -> list[str]:
    """Lists the socket names that Mellanox, SR-IOV, NVIDIA and GKE plugins give a resource."""
    domain, _, name = resource.partition("/")
    names = [f"{name}.sock", f"{domain}_{name}.sock"]
    if domain == "nvidia.com":
        names.append(f"nvidia-{name}.sock")
    if resource == "nvidia.com/gpu":
        names += ["nvidia.sock", "nvidiaGPU*.sock"]
    return names


def char_links(facts: Facts) -> Findings:
    facts.gpus()
    if facts.in_job:
        raise NotApplicable("a job's pod does not see the host's /dev/char")
    if not (links := need(facts.kernel).char_links):
        raise Skip("the device root has no character devices of NVIDIA's")
    if missing := [node for node, linked in links.items() if not linked]:
        yield warn(
            "no link in /dev/char, so a systemd reload may take GPUs from running containers",
            "run `nvidia-ctk system create-dev-char-symlinks --create-all` at each boot",
            *missing,
        )
    yield ok("/dev/char links to NVIDIA's nodes")


def plugin_warnings(facts: Facts) -> Findings:
    """Passes on those of the plugin's own warnings that no other check covers."""
    for text in facts.resources.warnings:
        if not any(part in text for part in _HAVE_OWN_CHECKS):
            seen, _, cure = text.rstrip(".").partition("; ")
            yield warn(seen, cure or "see `devplugin topo`")
    yield ok("discovery and the config give no other warning")
