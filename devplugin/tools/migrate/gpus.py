"""Builds our config's `gpus` and `health` from the settings of NVIDIA's plugin."""

import re
from collections.abc import Mapping

from msgspec.structs import replace

from devplugin.config import GpuHandover, Gpus, GpuSelector, Health, TimeSlicing, Xids
from devplugin.config.gpus import MIG_PREFIX, MOST_MPS_REPLICAS
from devplugin.tools.migrate.nvidia import NO_EFFECT
from devplugin.tools.migrate.values import Notes, Value

_InForce = Mapping[str, Value]
_MAX_REPLICAS = 256
_UUID_LENGTH = 40  # with its `GPU-`; the runtime also takes a unique beginning
_WAYS = "envvar", "volume-mounts", "cdi-annotations", "cdi-cri"
_FOR_CDI = "left out; devplugin writes no CDI specs for GPUs, so give it to nvidia-ctk."

# What has no place in our config: the values that need no word, and the word for any other.
_LEFT_OUT: dict[str, tuple[tuple[str, ...], str]] = {
    "NVIDIA_DRIVER_ROOT": (
        ("/",),
        "not part of the config. Set the chart's `driverRoot: {}`, or mount that folder and name "
        "it with `serve --driver-root`.",
    ),
    "DRIVER_ROOT_CTR_PATH": (
        ("/driver-root",),
        "not part of the config. It is `serve --driver-root {}`; with the chart's `driverRoot` "
        "it is not needed.",
    ),
    "KUBELET_SOCKET": (
        ("/var/lib/kubelet/device-plugins/kubelet.sock",),
        "not part of the config. Name the host's folder of {} in the chart's `devicePluginDir`, "
        "or the folder above that with `serve --kubelet-dir`.",
    ),
    "DEVICE_DISCOVERY_STRATEGY": (
        ("auto", "nvml"),
        "{} is not supported. Only GPUs that NVML lists are offered.",
    ),
    "NVIDIA_CDI_HOOK_PATH": (("/usr/bin/nvidia-ctk",), _FOR_CDI),
    "CDI_FEATURE_FLAGS": ((), _FOR_CDI),
    "CDI_DISABLE_HOOKS": ((), _FOR_CDI),
}
_LEFT_OUT_IF_ON = {
    "MOFED_ENABLED": "left out, for it gives every NIC to every GPU pod, which defeats per-NIC "
    "allocation. Pods that count on it get no RDMA device until you set `nics.accompany`, or "
    "they ask for a resource with `mode: pool`.",
    "IMEX_REQUIRED": "left out. GPUs are offered even on a node that lacks the IMEX channel.",
    "FAIL_ON_INIT_ERROR": "left out. Without NVML, devplugin keeps running and tries again.",
}


def gpus_section(settings: _InForce, notes: Notes) -> Gpus:
    """Translates the settings in force in NVIDIA's plugin."""
    for name, (usual, effect) in _LEFT_OUT.items():
        if (text := settings[name].text()) and text.lower() not in usual:
            notes.add(settings[name], effect.format(text))
    for name, effect in _LEFT_OUT_IF_ON.items():
        if settings[name].is_on():
            notes.add(settings[name], effect)
    gpus = Gpus(
        mig=settings["MIG_STRATEGY"].choice("none", "single", "mixed"),
        handover=_handover(settings, notes),
    )
    sharing, policy = settings["sharing"], settings["SHARED_DEVICES_ALLOCATION_POLICY"]
    block = sharing["mps"] or sharing["timeSlicing"]
    sliced = _time_slicing(block, policy, gpus, notes)
    gpus = sharing.build(Gpus, mig=gpus.mig, handover=gpus.handover, time_slicing=sliced)
    gpus = _with_mps(settings, gpus, notes) if sharing["mps"] else gpus
    visible = settings["NVIDIA_VISIBLE_DEVICES"]
    include = _visible(visible, notes)
    return visible.build(lambda: replace(gpus, include=include))


def _visible(value: Value, notes: Notes) -> tuple[GpuSelector, ...]:
    """Selects the GPUs that the plugin's own container was given, for it offered no others."""
    devices = [word.text().rpartition("=")[2] for word in value.words()]  # a CDI name has a `=`
    if not devices or "all" in map(str.lower, devices):
        return ()
    if devices[0].lower() in ("void", "none") or devices[0].startswith("/"):
        notes.add(value, "names no GPU, so the plugin got its own in another way; all are offered.")
        return ()
    names, uuids = [], []
    for device in devices:
        if index := re.fullmatch(r"([0-9]{1,4})(:[0-9]+)?", device):
            names.append(f"GPU{int(index[1])}")
            if index[2]:
                notes.add(value, f"{device} is one MIG instance, but all of its GPU is offered.")
        elif re.fullmatch(r"GPU-[-0-9a-f]+", device, re.IGNORECASE):
            uuids.append(device if len(device) >= _UUID_LENGTH else f"{device}*")
        else:
            raise value.error(f"{device!r} is no GPU's index or UUID; name the GPU by either")
    notes.add(
        value,
        "only these GPUs are offered. A privileged plugin saw the others too; if yours was, "
        "remove `gpus.include`.",
    )
    by_name = [GpuSelector(name=tuple(dict.fromkeys(names)))] if names else []
    return (*by_name, *([GpuSelector(uuid=tuple(uuids))] if uuids else []))


def _with_mps(settings: _InForce, gpus: Gpus, notes: Notes) -> Gpus:
    """Turns the replicas in `gpus.timeSlicing` into those of MPS."""
    block, root = settings["sharing"]["mps"], settings["MPS_ROOT"]
    if settings["sharing"]["timeSlicing"].pairs():
        notes.add(settings["sharing"]["timeSlicing"], f"beside `mps`, {NO_EFFECT}")
    if gpus.mig == "mixed":
        notes.add(block, "left out; NVIDIA's plugin refuses it beside the MIG strategy mixed.")
        return replace(gpus, time_slicing=())
    if not gpus.time_slicing:
        return gpus
    notes.add(
        block,
        "the replicas are unhealthy until NVIDIA's MPS control daemon runs. Set the chart's "
        "`mps.daemon` to `chart`, or keep your daemon and set it to `external`.",
    )
    if gpus.mig == "single":
        notes.add(settings["MIG_STRATEGY"], "left out, for MPS cannot share MIG instances.")
    sliced = gpus.pool_for(gpus.resource)
    allows_several = block.pairs().get("failRequestsGreaterThanOne") and not sliced.one_only
    if (replicas := gpus.time_slicing[0].replicas) > MOST_MPS_REPLICAS:
        notes.add(block, f"cut to {MOST_MPS_REPLICAS} replicas, the most that the daemon makes.")
    pool = replace(
        sliced,
        mode="mps",
        replicas=min(replicas, MOST_MPS_REPLICAS),
        refuse_more_than_one=False if allows_several else None,
        policy="packed" if sliced.policy == "packed" else None,
    )
    handover = root.build(replace, gpus.handover, mps_root=root.text() or gpus.handover.mps_root)
    return block.build(Gpus, pools=(pool,), handover=handover)


def _handover(settings: _InForce, notes: Notes) -> GpuHandover:
    ways, channels = settings["DEVICE_LIST_STRATEGY"], settings["IMEX_CHANNEL_IDS"]
    if any(channel.number() for channel in channels.words()):
        raise channels.error("only channel 0 can be given")
    handover = GpuHandover(
        via=tuple(dict.fromkeys(way.choice(*_WAYS) for way in ways.words())) or ("envvar",),
        ids=settings["DEVICE_ID_STRATEGY"].choice("uuid", "index"),
        device_specs=settings["PASS_DEVICE_SPECS"].is_on(),
        gds=settings["GDS_ENABLED"].is_on(),
        gdrcopy=settings["GDRCOPY_ENABLED"].is_on(),
        imex=bool(channels.words()),
    )
    for field, value in (
        ("device_root", settings["NVIDIA_DRIVER_ROOT"]),  # unless the next is set
        ("device_root", settings["NVIDIA_DEV_ROOT"]),
        ("cdi_annotation_prefix", settings["CDI_ANNOTATION_PREFIX"]),
    ):
        if value.text():
            handover = value.build(replace, handover, **{field: value.text()})
    if handover.uses_cdi:
        notes.add(
            ways,
            "NVIDIA's plugin wrote the GPUs' CDI specs, and devplugin does not. Pods start only "
            f"where nvidia-ctk has generated them, with the vendor {handover.cdi_vendor}. Under "
            "the GPU Operator, the chart's preset deploy/presets/gpu-operator.yaml does that.",
        )
    return handover


def _time_slicing(block: Value, policy: Value, gpus: Gpus, notes: Notes) -> tuple[TimeSlicing, ...]:
    """Reads `sharing.timeSlicing` or `sharing.mps`, which have the same keys."""
    replicas = _replicas(block, gpus, notes) if block.pairs() else {}
    order = policy.choice("distributed", "packed")
    if order == "packed" and (not replicas or gpus.mig != "none"):
        notes.add(policy, "holds only for shared resources; the strategy places the others.")
    return tuple(
        TimeSlicing(
            resource=None if name == gpus.resource else name,
            replicas=count,
            rename=_switch(block, "renameByDefault", notes),
            refuse_more_than_one=_switch(block, "failRequestsGreaterThanOne", notes),
            policy=order,
        )
        for name, count in replicas.items()
    )


def _switch(block: Value, key: str, notes: Notes) -> bool:
    """Reads a sharing switch, which NVIDIA's plugin knows in one letter case only."""
    if block[key] and key not in block.pairs():
        notes.add(block[key], f"it is not spelled {key}, so {NO_EFFECT}")
        return False
    return block[key].is_on()


def _replicas(block: Value, gpus: Gpus, notes: Notes) -> dict[str, int]:
    """The number of replicas of each shared resource."""
    block.note_others(("renameByDefault", "failRequestsGreaterThanOne", "resources"), notes)
    if not block["resources"].items():
        raise block["resources"].error("list at least one, with `name` and `replicas`")
    replicas: dict[str, int] = {}
    for entry in block["resources"].items():
        entry.note_others(("name", "replicas", "rename", "devices"), notes)
        if not (name := entry["name"].text()):
            raise entry["name"].error(f"missing; name a resource, such as {gpus.resource}")
        name = f"nvidia.com/{name.removeprefix('nvidia.com/')}"
        count = entry["replicas"].number(least=2)
        for ignored in entry["rename"], entry["devices"]:
            if ignored.data not in (None, "all"):
                notes.add(ignored, NO_EFFECT)
        if name != gpus.resource and not (gpus.mig == "mixed" and name.startswith(MIG_PREFIX)):
            notes.add(entry, f"the MIG strategy {gpus.mig} never offers {name}, so {NO_EFFECT}")
            continue
        if count > _MAX_REPLICAS:
            notes.add(entry["replicas"], f"cut to the limit of {_MAX_REPLICAS}, so fewer pods fit.")
        if name in replicas:
            notes.add(entry, f"a second entry for {name}; the larger count holds, as it did.")
        replicas[name] = max(replicas.get(name, 0), min(count, _MAX_REPLICAS))
    return replicas


def health_section(settings: _InForce, notes: Notes) -> Health:
    """Translates the lists of Xids that NVIDIA's plugin ignores or counts."""
    off, on = settings["DP_DISABLE_HEALTHCHECKS"], settings["DP_ENABLE_HEALTHCHECKS"]
    ignored, fatal = _xids(off, notes), _xids(on, notes)
    if fatal is None:
        notes.add(
            on,
            "`all` is left out, as is any list of Xids to ignore, which it overrode. Xids that "
            "applications cause leave a GPU in service, unless you list them in `health.xids`.",
        )
        return Health()
    if ignored is None:
        notes.add(
            off,
            "health checks cannot be switched off all at once, so a faulty GPU is kept from new "
            "pods. List what should not count in `health.ignore` or `health.xids.ignore`.",
        )
        if fatal:
            notes.add(on, f"with all checks off, {NO_EFFECT}")
        return Health()
    if fatal:
        notes.add(
            on,
            "these Xids keep a GPU out until it is reset or you run `devplugin clear`; a restart "
            "of the plugin no longer does it. Under `health.xids.hold` it would return by itself.",
        )
    return Health(xids=Xids(ignore=tuple(sorted(ignored - fatal)), reset=tuple(sorted(fatal))))


def _xids(value: Value, notes: Notes) -> set[int] | None:
    """The Xids that a variable lists, or None if it says `all`."""
    words = [word.text().lower() for word in value.words()]
    if "all" in words or "xids" in words:
        return None
    numbers = set()
    for word in words:
        if re.fullmatch(r"[0-9]{1,18}", word):
            numbers.add(int(word))
        else:
            notes.add(value, f"{word!r} is no Xid, so {NO_EFFECT}")
    return numbers
