"""Tries CUDA in a child, on the GPUs that no pod holds."""

from collections.abc import Sequence
from pathlib import Path

from devplugin.hardware.cuda import CudaStart
from devplugin.model import Gpu
from devplugin.system.child import Child, ChildGone
from devplugin.system.parent import json_codec
from devplugin.tools.doctor.facts import NO_KUBELET, CudaTrial, Facts, Holders
from devplugin.tools.doctor.findings import Skip

_OVERRIDE = "--cuda all tries anyway"


def candidates(facts: Facts, even_held: bool) -> list[Gpu]:
    """Raises Skip if there are none."""
    vitals = facts.snapshot.vitals
    gpus = [gpu for gpu in facts.gpus() if not (vitals[gpu.id].lost or vitals[gpu.id].error)]
    if not (gpus := [gpu for gpu in gpus if gpu.mig is None]):
        raise Skip("every GPU is in MIG mode, or does not answer")
    if even_held or (facts.holders == NO_KUBELET and not facts.in_pod):
        return gpus
    if not isinstance(facts.holders, Holders) or facts.holders.error:
        raise Skip(f"the kubelet does not say which GPUs pods hold; {_OVERRIDE}")
    if not (gpus := [gpu for gpu in gpus if gpu.id not in facts.holders.devices]):
        raise Skip(f"pods hold every GPU, or may; {_OVERRIDE}")
    return gpus


async def trial(gpus: Sequence[Gpu], driver_root: Path, seconds: float) -> CudaTrial:
    ids = tuple(gpu.id for gpu in gpus)
    arguments, codec = (str(driver_root), *ids), json_codec(CudaStart)
    async with Child[CudaStart]("devplugin.hardware.cuda", *arguments, codec=codec) as child:
        try:
            outcome = await child.receive(seconds)
        except ChildGone as end:
            outcome = CudaStart(library="", error=f"the process that tried it {end}")
    if outcome is None:
        outcome = CudaStart(library="", error=f"it hangs: no answer in {seconds:g} s")
    return CudaTrial(tried=ids, outcome=outcome)
