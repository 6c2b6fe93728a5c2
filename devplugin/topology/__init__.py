"""Described machines: the built-in ones, and the files that describe one."""

from devplugin.model import InputError, Machine, Snapshot
from devplugin.topology import elements, nccl, topo_json


def parse(text: str, source: str) -> Snapshot:
    """The machine that `text` describes, in any format. `source` names it in messages."""
    if topo_json.recognises(text):
        return topo_json.parse(text, source)
    from devplugin.topology import smi  # a node that discovers its machine needs no other reader

    try:
        machine, warnings = _read_xml(text) if elements.recognises(text) else smi.read(text)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    named = tuple(f"{source}: {warning}" for warning in warnings)
    return Snapshot(machine=machine, described=True, warnings=named)


def _read_xml(text: str) -> tuple[Machine, list[str]]:
    from devplugin.topology import hwloc

    root, readers = elements.read_xml(text), {"system": nccl.read, "topology": hwloc.read}
    if root.tag not in readers:
        raise root.error("NCCL's topology starts with <system> and hwloc's with <topology>")
    return readers[root.tag](root)
