"""Checks of the RDMA ports, and of what a process needs in order to use them."""

from collections import Counter
from collections.abc import Sequence
from ipaddress import IPv6Address

from devplugin.frontends.nri import NriStatus
from devplugin.health import findings as health
from devplugin.model import Nic, Port
from devplugin.tools.doctor.facts import Facts, Kernel, UnknownFact, need
from devplugin.tools.doctor.report import Findings, NotApplicable, Skip, fail, ok, warn

COUNTER_LIMITS = {
    "link_downed": 10,
    "link_error_recovery": 10,
    "local_link_integrity_errors": 10,
    "symbol_error": 1000,
    "port_rcv_errors": 1000,
}
"""Counts since boot that a sound link stays under. Those that congestion raises are left out."""

_ENOUGH_MEMLOCK = 1 << 30
_EXCLUDE = "if it is unused, add it to nics.exclude"


def label(nic: Nic, port: Port) -> str:
    """Names a port as NCCL_IB_HCA does: with its number only if the NIC has several."""
    return f"{nic.name}:{port.number}" if len(nic.ports) > 1 else nic.name


def ports(facts: Facts) -> Findings:
    cards = facts.kernel.infiniband_addresses if isinstance(facts.kernel, Kernel) else ()
    if cards and not facts.machine.nics and facts.config.nics.enabled and not facts.nics_hang:
        # Only a warning: on some GPU boards such functions manage the NVSwitches, and nothing else.
        cure = "load its RDMA driver, such as mlx5_ib"
        yield warn("an InfiniBand card has no RDMA device", cure, *cards)
    for nic in facts.nics():
        if not nic.ports:
            yield warn("it shows no ports", "see the kernel's log", nic.name)
        for port in (port for port in nic.ports if not port.active):
            seen = f"the port is {port.state} ({port.physical_state})"
            say = warn if _may_be_spare(facts, nic, port) else fail
            yield say(seen, f"{_port_cure(port)}; {_EXCLUDE}", label(nic, port))
    yield ok("every port is active")


def _may_be_spare(facts: Facts, nic: Nic, port: Port) -> bool:
    """Whether a port that is down may simply never have been cabled.

    It has not been seen to go down, and its card, or every GPU, has another that is up.
    """
    details = {} if isinstance(facts.ports, UnknownFact) else facts.ports
    detail = details.get((nic.id, port.number))
    if port.state != "DOWN" or (detail and detail.counters.get("link_downed")):
        return False
    if _is_up(nic):
        return facts.config.health.port_down == "degraded"
    near = [facts.near_nics(gpu) for gpu in facts.machine.gpus]
    if near and all(nic not in nics and any(map(_is_up, nics)) for nics in near):
        return True
    slot = (nic.pci_address or "")[:-1]  # without the function's number
    card = (each for each in facts.machine.nics if slot and (each.pci_address or "")[:-1] == slot)
    return any(map(_is_up, card))


def _is_up(nic: Nic) -> bool:
    return any(port.active for port in nic.ports)


def _port_cure(port: Port) -> str:
    if port.state in ("INIT", "ARMED"):
        return "the link is up, but no subnet manager has configured it: check OpenSM or UFM"
    if port.physical_state == "Disabled":
        return "bring its interface up, and check that a cable is in"
    return "check the cable and the switch's port"


def rates(facts: Facts) -> Findings:
    nics, rails = facts.nics(), facts.rails()
    if not any(nic.model and nic.rate_gbps for nic in nics):
        raise Skip("no active port is of a known model")
    # A storage NIC may be of the rails' model, and slower by design.
    for siblings in [n for n in nics if n.id in rails], [n for n in nics if n.id not in rails]:
        usual = health.usual_rates(siblings)
        for nic in siblings:
            found = health.of_nic(nic, facts.config.health, described=True, best={}, usual=usual)
            for finding in (each for each in found if each.reason == "low_rate"):
                yield warn(finding.seen, "reseat or replace the cable; check the switch", nic.name)
    yield ok("no NIC is slower than most of its model")


def link_layers(facts: Facts) -> Findings:
    facts.nics()
    near = {
        gpu.name: layers
        for gpu in facts.gpus()
        if (layers := {layer for nic in facts.near_nics(gpu) for layer in nic.link_layers})
    }
    if not near:
        raise NotApplicable("no NIC of a known link layer is near a GPU")
    gpus_near = Counter(layer for layers in near.values() for layer in layers)
    usual = max(sorted(gpus_near), key=lambda layer: gpus_near[layer])
    if odd := [gpu for gpu, layers in near.items() if usual not in layers]:
        cure = "set the port's type (mlxconfig LINK_TYPE_P1); NCCL cannot join the two kinds"
        yield warn(f"no near NIC is {usual}, as the other GPUs' are", cure, *odd)
    yield ok(f"the GPUs' near NICs are {usual}")


def error_counters(facts: Facts) -> Findings:
    nics, details = facts.nics(), need(facts.ports)
    counted = {label(n, p): details[n.id, p.number].counters for n in nics for p in n.ports}
    if not any(counted.values()):
        raise NotApplicable("these NICs have no error counters")
    for name, counters in counted.items():
        if high := [f"{c} is {n}" for c, n in counters.items() if n >= COUNTER_LIMITS[c]]:
            cure = "if it still rises, clean or replace the cable or its transceiver"
            yield warn(", ".join(high), cure, name)
    yield ok("the error counters are low")


def gids(facts: Facts) -> Findings:
    nics, details = facts.nics(), need(facts.ports)
    tables = [
        (nic, port, detail.roce_v2_gids)
        for nic in nics
        for port in nic.ports
        # A virtual function gets its address in the pod.
        if (detail := details[nic.id, port.number]).roce_v2_gids is not None
        and port.active
        and not detail.virtual
    ]
    if not tables:
        raise NotApplicable("no active RoCE port has a GID table of the host's")
    for nic, port, table in tables:
        if _has_address(table):
            continue
        need(facts.addresses)  # some drivers hide the GIDs of other network namespaces
        if not table:
            cure = "enable RoCE on the NIC (devlink's enable_roce)"
            yield fail("it has no RoCE v2 GID", cure, label(nic, port))
            continue
        # Where most siblings have no address either, pods probably bring their own.
        alike = [_has_address(other) for each, _, other in tables if each.model == nic.model]
        say = fail if 2 * sum(alike) >= len(alike) else warn
        cure = f"give its interface an IP address, unless pods bring their own; {_EXCLUDE}"
        yield say("its only RoCE v2 GIDs are link-local", cure, label(nic, port))
    yield ok("every RoCE port has a v2 GID with an IP address")


def _has_address(table: Sequence[IPv6Address]) -> bool:
    return any(not gid.is_link_local for gid in table)


def device_nodes(facts: Facts) -> Findings:
    nics, nodes = facts.nics(), need(facts.kernel).dev_nodes
    if facts.in_job:  # sysfs lists the NICs of other pods too
        nics = [nic for nic in nics if f"infiniband/{nic.uverbs}" in nodes]
    if not nics:
        yield warn("this pod has no uverbs node", "if it needs RDMA, ask for NICs in its limits")
        return
    for nic in nics:
        if not nic.uverbs:
            yield fail("it has no uverbs device", "modprobe ib_uverbs", nic.name)
        elif f"infiniband/{nic.uverbs}" not in nodes:
            cure = "run `udevadm trigger`; in a container, check --dev-root"
            yield fail("its uverbs node is not in /dev/infiniband", cure, nic.name)
    if not facts.snapshot.rdma_cm:
        yield warn("there is no rdma_cm node, so pods cannot use librdmacm", "modprobe rdma_ucm")
    yield ok("the uverbs nodes and rdma_cm exist")


def memlock(facts: Facts) -> Findings:
    facts.nics()
    if isinstance(nri := facts.nri, NriStatus) and nri.connected:
        if nri.memlock_bytes is not None and nri.memlock_bytes < _ENOUGH_MEMLOCK:
            seen = f"NRI lets a container with a NIC lock only {nri.memlock_bytes >> 10} KiB"
            yield warn(
                seen, "see kube.nri" if nri.trouble else "raise nri.memlockMiB, or remove it"
            )
        yield ok("NRI lets a container with a NIC lock enough memory")
        return
    found = need(facts.memlock)
    whose = found.runtime or ("this pod" if facts.in_pod else "this process")
    if found.limit is None or found.limit >= _ENOUGH_MEMLOCK:
        yield ok(f"{whose} may lock enough memory")
        return
    seen = f"{whose} may lock only {found.limit >> 10} KiB"
    if found.runtime or facts.in_pod:
        cure = "unless NRI lifts it, give RDMA pods IPC_LOCK or the runtime LimitMEMLOCK=infinity"
        yield warn(f"{seen}; pods inherit the runtime's limit", cure)
    else:
        cure = "raise `ulimit -l`, in /etc/security/limits.conf or with LimitMEMLOCK=infinity"
        say = warn if found.exempt else fail
        yield say(f"{seen}, so registering memory fails without IPC_LOCK", cure)


def netns_mode(facts: Facts) -> Findings:
    facts.nics()
    if (shared := need(facts.kernel).rdma_netns_shared) is None:
        raise Skip("ib_core does not show its netns mode")
    resources = facts.resources
    moved = {name for name, advertised in resources.placeable.items() if advertised.multus}
    unmoved = [name for name in resources.nic_resources if name not in moved]
    if not shared and (unmoved or resources.accompanying):
        yield warn(
            "RDMA devices are exclusive to a network namespace, so only hostNetwork pods see these",
            "run `rdma system set netns shared`, or move them in with Multus and the RDMA CNI",
            *unmoved,
        )
    yield ok(f"the netns mode is {'shared' if shared else 'exclusive'}")
