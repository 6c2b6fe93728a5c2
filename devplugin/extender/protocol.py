"""The JSON between kube-scheduler and an extender."""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
from msgspec import Raw, Struct

from devplugin.kube.manifests import Pod
from devplugin.model import InputError
from devplugin.model.errors import printable

MAX_BYTES = 32 << 20
MAX_NODES = 20_000


class _Name(Struct):
    name: str


class _Node(Struct):
    metadata: _Name


class _Nodes(Struct):
    items: list[Raw] | None = None


@dataclass(frozen=True)
class Call:
    pod: Pod
    names: list[str]
    nodes: Mapping[str, Raw] | None
    """Whole Node objects by name, from a scheduler that is not told `nodeCacheCapable`."""


def read(body: bytes) -> Call:
    try:
        fields = msgspec.json.decode(body, type=dict[str, Raw])
        fields = {key.lower(): value for key, value in fields.items()}  # as Go reads them
        pod = msgspec.json.Decoder(Pod | None).decode(fields.get("pod", b"null"))
        names = msgspec.json.Decoder(list[str] | None).decode(fields.get("nodenames", b"null"))
        listed = msgspec.json.Decoder(_Nodes | None).decode(fields.get("nodes", b"null"))
        nodes = None
        if names is None and listed:
            items = listed.items or ()
            nodes = {msgspec.json.decode(item, type=_Node).metadata.name: item for item in items}
            names = list(nodes)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not an extender call: {printable(str(error))[:200]}") from None
    if pod is None or names is None:
        raise InputError("not an extender call: it needs Pod, and NodeNames or Nodes")
    if len(names) > MAX_NODES:
        raise InputError(f"over the limit of {MAX_NODES} nodes")
    return Call(pod, names, nodes)


def filtered(call: Call, passed: list[str], refused: Mapping[str, str]) -> bytes:
    # "Unresolvable" keeps preemption away, which asks no filter of ours and would evict in vain.
    answer: dict[str, object] = {"FailedAndUnresolvableNodes": refused}
    if call.nodes is None:
        answer["NodeNames"] = passed
    else:
        answer["Nodes"] = {"items": [call.nodes[name] for name in passed]}
    return msgspec.json.encode(answer)


def prioritized(scores: Mapping[str, int]) -> bytes:
    return msgspec.json.encode([{"Host": name, "Score": score} for name, score in scores.items()])
