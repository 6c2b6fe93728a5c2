"""Described machines: the built-in ones, and the files that describe one."""

from devplugin.formats import smi, topo_json
from devplugin.model import Snapshot


def parse(text: str, source: str) -> Snapshot:
    """The machine that `text` describes, in either format. `source` names it in messages."""
    read = topo_json.parse if topo_json.recognises(text) else smi.parse
    return read(text, source)
