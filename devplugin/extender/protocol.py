"""The JSON of kube-scheduler's calls to an extender, and of the answers."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct, field

from devplugin.kube.manifests import PodManifest
from devplugin.model import InputError
from devplugin.model.errors import printable
from devplugin.system.http import Response

T = TypeVar("T")

_MAX_NODES = 20_000


class _Named(Struct):
    name: str


class _Node(Struct):
    metadata: _Named


class _Nodes(Struct):
    items: list[Raw] | None = None


class _Victim(Struct):
    uid: str = field(name="UID")


class Victims(Struct):
    """The pods that the scheduler would evict from one node."""

    pods: list[_Victim] | None = field(name="Pods", default=None)
    violations: int = field(name="NumPDBViolations", default=0)

    @property
    def uids(self) -> set[str]:
        return {pod.uid for pod in self.pods or ()}


class _WholeVictims(Struct):
    pods: list[PodManifest] | None = field(name="Pods", default=None)
    violations: int = field(name="NumPDBViolations", default=0)


@dataclass(frozen=True)
class NodesCall:
    """The body of `/filter` and `/prioritize`: a pod, and the nodes that it might go to."""

    pod: PodManifest
    names: list[str]
    nodes: Mapping[str, Raw] | None
    """Whole Node objects by name, from a scheduler that is not told `nodeCacheCapable`."""


def read_nodes_call(body: bytes) -> NodesCall:
    with _fields(body) as fields:
        pod, names = _field(fields, "pod", PodManifest), _field(fields, "nodenames", list[str])
        listed, nodes = _field(fields, "nodes", _Nodes), None
        if names is None and listed:
            items = listed.items or ()
            nodes = {msgspec.json.decode(item, type=_Node).metadata.name: item for item in items}
            names = list(nodes)
    if pod is None or names is None:
        raise InputError("not an extender call: it needs Pod, and NodeNames or Nodes")
    _check_count(len(names))
    return NodesCall(pod, names, nodes)


def read_preempt_call(body: bytes) -> tuple[PodManifest, dict[str, Victims]]:
    """The pod, and by node the victims that would make room for it."""
    with _fields(body) as fields:
        pod = _field(fields, "pod", PodManifest)
        victims = _field(fields, "nodenametometavictims", dict[str, Victims])
        whole = _field(fields, "nodenametovictims", dict[str, _WholeVictims])
    if victims is None and whole is not None:  # from a scheduler not told `nodeCacheCapable`
        victims = {
            node: Victims([_Victim(pod.metadata.uid) for pod in each.pods or ()], each.violations)
            for node, each in whole.items()
        }
    if pod is None or victims is None:
        raise InputError(
            "not an extender call: it needs Pod, and NodeNameToMetaVictims or NodeNameToVictims"
        )
    _check_count(len(victims))
    return pod, victims


def filter_result(
    call: NodesCall, passed: list[str], refused: Mapping[str, str], for_now: Mapping[str, str]
) -> Response:
    """The scheduler tries no preemption on the `refused` nodes: by its own count the pod fits
    there, so it would find no victim. Those refused `for_now` it goes on waiting for.
    """
    answer: dict[str, object] = {"FailedAndUnresolvableNodes": refused, "FailedNodes": for_now}
    if call.nodes is None:
        answer["NodeNames"] = passed
    else:
        answer["Nodes"] = {"items": [call.nodes[name] for name in passed]}
    return _json(answer)


def priority_list(by_node: Mapping[str, int]) -> Response:
    return _json([{"Host": name, "Score": score} for name, score in by_node.items()])


def preempt_result(by_node: Mapping[str, Victims]) -> Response:
    return _json({"NodeNameToMetaVictims": by_node})


@contextlib.contextmanager
def _fields(body: bytes) -> Iterator[dict[str, Raw]]:
    """Yields a call's fields by their names in lower case, since Go reads any case."""
    try:
        fields = msgspec.json.decode(body, type=dict[str, Raw])
        yield {key.lower(): value for key, value in fields.items()}
    except (ValueError, RecursionError) as error:
        raise InputError(f"not an extender call: {printable(str(error))[:200]}") from None


def _field(fields: Mapping[str, Raw], key: str, kind: type[T]) -> T | None:
    found: T | None = msgspec.json.decode(fields.get(key, b"null"), type=kind | None)
    return found


def _check_count(nodes: int) -> None:
    if nodes > _MAX_NODES:
        raise InputError(f"over the limit of {_MAX_NODES} nodes")


def _json(answer: object) -> Response:
    return Response(msgspec.json.encode(answer), kind="application/json")
