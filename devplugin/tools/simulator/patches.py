"""JSON merge patches, and the API server's record of who last changed each field."""

import copy
from typing import Any

_Json = dict[str, Any]


def patched(old: _Json, patch: _Json, manager: str) -> _Json:
    new = copy.deepcopy(old)
    entries = new["metadata"].pop("managedFields", [])
    fields = {entry["manager"]: entry["fieldsV1"] for entry in entries}
    _merge(new, patch, fields.setdefault(manager, {}), list(fields.values()))
    new["metadata"]["managedFields"] = [{"manager": m, "fieldsV1": f} for m, f in fields.items()]
    return new


def _merge(target: _Json, patch: _Json, ours: _Json, everyones: list[_Json]) -> None:
    for key, value in patch.items():
        field = f"f:{key}"
        if isinstance(value, dict):
            inner = ours.setdefault(field, {})
            _merge(target.setdefault(key, {}), value, inner, [f.get(field, {}) for f in everyones])
        elif target.get(key) != value:
            for fields in everyones:
                fields.pop(field, None)
            if value is None:
                del target[key]
            else:
                target[key], ours[field] = value, {}
