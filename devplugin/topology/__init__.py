"""Described machines: the built-in ones, and the files that describe one."""

from devplugin.model import Snapshot
from devplugin.topology import nccl, smi, topo_json


def parse(text: str, source: str) -> Snapshot:
    """The machine that `text` describes, in any format. `source` names it in messages."""
    if topo_json.recognises(text):
        return topo_json.parse(text, source)
    if nccl.recognises(text):
        return nccl.parse(text, source)
    return smi.parse(text, source)
