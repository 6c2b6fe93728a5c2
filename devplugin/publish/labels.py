"""A node's labels. They describe the machine, so a fault leaves them as they were."""

import itertools
import re
from collections.abc import Mapping, Sequence, Set

from devplugin.config.named import LABEL as CONFIG
from devplugin.kube import objects
from devplugin.kube.api import MANAGER
from devplugin.kube.objects import NODES, Write
from devplugin.model import Nic, NvmlState, Snapshot
from devplugin.model.devices import Distance
from devplugin.node.state import Node
from devplugin.publish.publisher import Plan, seen_node
from devplugin.resources import Resources

INTERCONNECT = "devplugin/interconnect"
NICS = "devplugin/nics"
LINK_LAYER = "devplugin/link-layer"
GPUDIRECT = "devplugin/gpudirect"
CLIQUE = "nvidia.com/gpu.clique"
_OWN = frozenset({INTERCONNECT, NICS, LINK_LAYER, GPUDIRECT})

_VALUE = re.compile(r"[A-Za-z0-9]([-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?")
_SET_BY_GFD = "nvidia.com/gfd.timestamp", "nvidia.com/gpu.machine"
_DEPLOYS_GFD = "nvidia.com/gpu.deploy.gpu-feature-discovery"

Labels = dict[str, str | None]


def describe(snapshot: Snapshot, resources: Resources) -> Labels:
    """The labels for these healthy resources, with None for one that cannot be judged now."""
    machine = resources.machine
    offered = (
        device for advertised in resources.advertised.values() for device in advertised.members
    )
    nics = {d.id: d for d in (*offered, *resources.accompanying) if isinstance(d, Nic)}
    labels: Labels = {NICS: str(len(nics))}
    if layers := {layer.value for nic in nics.values() for layer in nic.link_layers}:
        labels[LINK_LAYER] = layers.pop() if len(layers) == 1 else "mixed"
    unread = not snapshot.described and snapshot.nvml is not NvmlState.RUNNING
    if unread and (machine.gpus or snapshot.gpus_on_bus):
        return labels | dict.fromkeys((INTERCONNECT, GPUDIRECT, CLIQUE))
    if gpus := [gpu.id for gpu in machine.gpus if gpu.id not in resources.hidden]:
        is_near = all(any(machine.distance(g, n) <= Distance.PXB for n in nics) for g in gpus)
        labels[INTERCONNECT] = _interconnect(snapshot, gpus)
        labels[GPUDIRECT] = "true" if is_near else "false"
        labels |= _clique(snapshot, gpus)
    return labels


def changes(
    wanted: Labels, present: Mapping[str, str], ours: Set[str], foreign: Set[str]
) -> Labels:
    """A merge patch. `ours` and `foreign` are the labels that we have set, and that others have."""
    wanted = dict(wanted)
    has_gfd = present.get(_DEPLOYS_GFD) == "true" or any(key in present for key in _SET_BY_GFD)
    # An equal value stays ours on record when GFD writes it too, so a true one is not removed.
    if has_gfd and wanted.get(CLIQUE) not in (None, present.get(CLIQUE)):
        del wanted[CLIQUE]
    free = (_OWN | ours | ({CLIQUE} - present.keys())) - foreign - {CONFIG}
    patch: Labels = dict.fromkeys(free & present.keys() - wanted.keys())
    return patch | {k: v for k, v in wanted.items() if k in free and v and v != present.get(k)}


def _interconnect(snapshot: Snapshot, gpus: Sequence[str]) -> str | None:
    joined = [snapshot.machine.nvlinks(a, b) > 0 for a, b in itertools.combinations(gpus, 2)]
    if joined and all(joined):
        return "nvlink"
    if any(v.nvlinks < v.most_nvlinks or v.fabric_ready is False for v in snapshot.vitals.values()):
        return None
    return "nvlink-partial" if any(joined) else "pcie"


def _clique(snapshot: Snapshot, gpus: Sequence[str]) -> Labels:
    def answers(gpu: str) -> bool:
        vitals = snapshot.vitals.get(gpu)
        troubled = vitals and (vitals.lost or vitals.error or vitals.fabric_ready is False)
        return not troubled and gpu not in snapshot.absent

    cliques = {gpu.clique for gpu in snapshot.machine.gpus if gpu.id in gpus and answers(gpu.id)}
    if not cliques:
        return {CLIQUE: None}
    clique = cliques.pop()
    return {CLIQUE: clique} if clique and not cliques and _VALUE.fullmatch(clique) else {}


class LabelsPart:
    """Publishes the labels on the Node."""

    kind = "labels"

    def __init__(self, mirror: objects.Mirrored[objects.NodeObject], node: Node) -> None:
        self._mirror, self._node = mirror, node
        self._planned: tuple[object, Plan] = None, Plan()

    async def plan(self) -> Plan:
        metadata = seen_node(self._mirror).metadata
        snapshot, resources = self._node.state.snapshot, self._node.state.healthy_resources
        if (inputs := (metadata, snapshot, resources)) != self._planned[0]:
            managers = {
                key: metadata.managers("metadata", "labels", key) for key in metadata.labels
            }
            patch = changes(
                describe(snapshot, resources),
                metadata.labels,
                ours={key for key, names in managers.items() if MANAGER in names},
                foreign={key for key, names in managers.items() if names - {MANAGER}},
            )
            write = Write(
                "PATCH", NODES, {"metadata": {"labels": patch}}, metadata.resource_version
            )
            self._planned = inputs, Plan(write if patch else None)
        return self._planned[1]
