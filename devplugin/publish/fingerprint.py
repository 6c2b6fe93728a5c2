"""The digest by which a NUMA-aware scheduler tells whether an object counts the pods it knows."""

from collections.abc import Iterable, Set

from devplugin.model import PodName
from devplugin.model.pods import Specs

METHOD = "all"


def fingerprint(pods: Iterable[PodName]) -> str:
    from xxhash import xxh64_hexdigest, xxh64_intdigest  # most nodes never need it

    hashes = (xxh64_intdigest(p.name.encode(), xxh64_intdigest(p.namespace.encode())) for p in pods)
    return "pfp0v001" + xxh64_hexdigest(b"".join(h.to_bytes(8, "little") for h in sorted(hashes)))


def counted_pods(listed: Set[PodName], specs: Specs) -> set[PodName]:
    """The scheduler hashes the node's pods in the API server that are past Pending.

    That includes finished ones, which a newer kubelet does not list. Any other counts only once
    it is listed, for only then is what it holds subtracted.
    """
    return {pod for pod, spec in specs.items() if spec.finished or pod in listed}
