"""The CDI spec of one claim, which is all that reaches its containers."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

from devplugin.edits import ContainerEdits, edits_for
from devplugin.edits.grant import partial_grant
from devplugin.frontends.dra.claims import Claim
from devplugin.frontends.dra.plan import User
from devplugin.model import Device, InputError, Role
from devplugin.model.claims import ClaimedSlot, ClaimName
from devplugin.node.state import NodeState

_KIND = "devplugin/claim"


def file_name(claim: ClaimName) -> str:
    if not re.fullmatch(r"[0-9A-Za-z][-0-9A-Za-z]{0,99}", claim.uid):
        raise InputError(f"{claim.uid[:100]!r} is no UID")
    return f"devplugin-claim-{claim.uid}.json"


def spec_and_names(
    claim: Claim, devices: Mapping[ClaimedSlot, Device], users: Sequence[User], state: NodeState
) -> tuple[str, dict[ClaimedSlot, list[str]]]:
    """Returns the spec as JSON, and the CDI names for each slot. `devices` has all the pod's.

    Our names say nothing of the device. A kubelet that has restarted adds a second answer to the
    first, and a container cannot start if some name in either has lost its spec.
    """
    entries, names, resolvable = [], {}, state.cdi_names or frozenset()
    for number, slot in enumerate(claim.slots):
        sharing = [user for user in users if slot in user.slots]
        listed = [devices[each] for each in _listed_with(slot, sharing)]
        grant = partial_grant(devices[slot], listed)
        edits = edits_for(grant, state.snapshot, state.config, resolvable)
        own = f"{claim.name.uid}-{number}"
        entries.append({"name": own, "containerEdits": _encoded(edits, _set_by(sharing))})
        others = (n for n in edits.cdi_devices if n in resolvable or not state.snapshot.described)
        names[slot] = [f"{_KIND}={own}", *others]
    return json.dumps({"cdiVersion": "0.5.0", "kind": _KIND, "devices": entries}, indent=2), names


def _listed_with(slot: ClaimedSlot, sharing: Sequence[User]) -> Iterable[ClaimedSlot]:
    """The slots whose devices this one's variables list: those that all its containers have.

    Any slot's variables may be the last that the runtime sets, so each has the whole list. But a
    claim that other pods may use lists nothing of a claim that they cannot.
    """
    common = frozenset.intersection(*(user.slots for user in sharing))
    return (each for each in common if slot.private or not each.private)


def _set_by(sharing: Sequence[User]) -> set[str]:
    """The variables that these containers set themselves, which CDI would override."""
    running = [user for user in sharing if user.spec.role is not Role.INIT]
    return {name for user in running or sharing for name in user.variables}


def _encoded(edits: ContainerEdits, left_out: set[str]) -> dict[str, object]:
    env = [f"{name}={value}" for name, value in edits.env.items() if name not in left_out]
    return {
        "env": env or ["DEVPLUGIN_CDI=1"],  # a runtime rejects a device that changes nothing
        "deviceNodes": [
            {"path": n.container_path, "hostPath": n.host_path, "permissions": n.permissions}
            for n in edits.device_nodes
        ],
        "mounts": [
            {"containerPath": m.container_path, "hostPath": m.host_path, "options": ["rbind"]}
            for m in edits.mounts
        ],
    }
