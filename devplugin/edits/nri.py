"""The annotations by which a grant reaches the NRI plugin, as the runtime creates its container.

Their keys have a colon, which Kubernetes allows in no pod's annotation. So they are ours even where
the runtime copies a pod's annotations to its containers, as CRI-O does.
"""

from collections.abc import Mapping

from devplugin.edits.grant import Grant
from devplugin.edits.values import ContainerEdits

GPUS, NICS = "devplugin/gpus:", "devplugin/nics:"
"""The resource follows, since the kubelet keeps one value for each key of a container's answers."""


def annotated(grant: Grant) -> ContainerEdits:
    ids = {GPUS: [entry.device.id for entry in grant.gpus], NICS: [nic.id for nic in grant.nics]}
    return ContainerEdits(annotations={k + grant.resource: ",".join(ids[k]) for k in ids if ids[k]})


def granted(annotations: Mapping[str, str], kind: str) -> set[str]:
    """The IDs of the physical GPUS or NICS in a container's annotations."""
    lists = (ids for key, ids in annotations.items() if key.startswith(kind))
    return {each for ids in lists for each in ids.split(",")}
