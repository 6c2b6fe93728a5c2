"""What a config means under `--api dra`, and which settings have no meaning there."""

from collections.abc import Iterator

from msgspec.structs import replace

from devplugin.config.reader import Invalid, KeyPath
from devplugin.config.settings import Config


def for_dra(config: Config, described: bool = False) -> Config:
    """The config with its devices handed over through CDI. Raises Invalid if DRA cannot serve it.

    A container's claims each add their edits, and of two values for one variable the later wins.
    So real GPUs go by their CDI names alone, which add up. A `described` GPU has nothing to open.
    """
    for path, what in _beyond_dra(config):
        cure = "remove it, or serve these nodes with `--api device-plugin`"
        raise Invalid(path, f"DRA serves only whole, exclusive devices, and not {what}; {cure}")
    gpus, nics = config.gpus, config.nics
    ways = gpus.handover.via if described else ("cdi-cri",)
    via = tuple("cdi-cri" if way == "cdi-annotations" else way for way in ways)
    return replace(
        config,
        gpus=replace(gpus, handover=replace(gpus.handover, via=via)),
        nics=replace(nics, via="cdi-cri") if nics.via == "cdi-annotations" else nics,
    )


def _beyond_dra(config: Config) -> Iterator[tuple[KeyPath, str]]:
    gpus, nics = config.gpus, config.nics
    if gpus.enabled:
        if gpus.mig != "none":
            yield ("gpus", "mig"), "MIG instances"
        if gpus.time_slicing:
            yield ("gpus", "timeSlicing"), "time-slicing"
        if gpus.memory.devices:
            yield ("gpus", "memory"), "GPU memory"
        for number, pool in enumerate(gpus.pools):
            if pool.mode != "exclusive":
                yield ("gpus", "pools", number, "mode"), f"`mode: {pool.mode}`"
    if nics.enabled:
        if nics.accompany.enabled:
            yield ("nics", "accompany"), "NICs that accompany GPUs"
        for number, nic_pool in enumerate(nics.pools):
            if nic_pool.mode != "exclusive":
                yield ("nics", "pools", number, "mode"), f"`mode: {nic_pool.mode}`"
            if nic_pool.multus:
                yield ("nics", "pools", number, "multus"), "Multus, which asks for a device plugin"
