"""Tries CUDA in a child, on the GPUs that no pod holds."""

import re
from collections.abc import Sequence
from pathlib import Path

from devplugin.hardware.child import Child, ChildGone
from devplugin.hardware.messages import CudaStart
from devplugin.model import Gpu
from devplugin.tools.doctor.facts import NO_KUBELET, CudaTrial, Facts, Holdings
from devplugin.tools.doctor.findings import Skip

_OF_GPUS = re.compile(r"gpu|^nvidia\.com/mig", re.IGNORECASE)
_OVERRIDE = "--cuda all tries anyway"


def candidates(facts: Facts, even_held: bool) -> list[Gpu]:
    """Raises Skip if there are none."""
    vitals = facts.snapshot.vitals
    gpus = [gpu for gpu in facts.gpus() if not (vitals[gpu.id].lost or vitals[gpu.id].error)]
    if not (gpus := [gpu for gpu in gpus if gpu.mig is None]):
        raise Skip("every GPU is in MIG mode, or does not answer")
    if even_held or (facts.holdings == NO_KUBELET and not facts.in_pod):
        return gpus
    if not isinstance(facts.holdings, Holdings) or facts.holdings.error:
        raise Skip(f"the kubelet does not say which GPUs pods hold; {_OVERRIDE}")
    held = set()
    for resource, held_id in facts.holdings.ids:
        # Plugins that share a GPU add a suffix of their own to its UUID.
        owners = {gpu for part, gpu in facts.machine.owners.items() if part in held_id}
        if (
            not owners
            and _OF_GPUS.search(resource)
            and resource not in facts.resources.nic_resources
        ):
            raise Skip(f"a pod holds {resource} by an ID that names no GPU; {_OVERRIDE}")
        held |= owners
    if not (gpus := [gpu for gpu in gpus if gpu.id not in held]):
        raise Skip(f"pods hold every GPU; {_OVERRIDE}")
    return gpus


async def trial(gpus: Sequence[Gpu], driver_root: Path, seconds: float) -> CudaTrial:
    ids = tuple(gpu.id for gpu in gpus)
    async with Child("devplugin.tools.doctor.sources.cuda_child", str(driver_root), *ids) as child:
        try:
            outcome = await child.receive(seconds)
        except ChildGone as end:
            outcome = CudaStart(library="", error=f"the process that tried it {end}")
    if not isinstance(outcome, CudaStart):
        outcome = CudaStart(library="", error=f"it hangs: no answer in {seconds:g} s")
    return CudaTrial(tried=ids, outcome=outcome)
