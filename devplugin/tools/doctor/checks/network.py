"""Checks of the host's interfaces, with advice on what to tell NCCL on the host's network."""

import ipaddress
import re
from collections import defaultdict
from collections.abc import Mapping
from statistics import median_high

from devplugin.edits.nics import nccl_selection
from devplugin.model import LinkLayer, Nic
from devplugin.tools.doctor.checks.rdma import label
from devplugin.tools.doctor.facts import Facts, Interface, need
from devplugin.tools.doctor.report import Findings, NotApplicable, Skip, fail, ok, warn

# The prefixes of interfaces that other nodes cannot reach, such as those of runtimes and CNIs.
_NODE_LOCAL = re.compile(
    "podman|nerdctl|docker|virbr|veth|dummy|tun|tap|tailscale|tmfifo|usb|cni|cali|cilium|lxc"
    "|flannel|vxlan|genev|weave|antrea|ovn|ovs|kube-|nodelocaldns|eni|gke|azv"
)
_LOOPBACK_OR_DOCKER_BRIDGE = re.compile(r"lo|br-[0-9a-f]{12}")
_TUNNELS = "vxlan", "geneve", "wireguard"
_NCCL_PASSES_OVER = "docker", "lo", "virbr"


def interfaces(facts: Facts) -> Findings:
    nics, known, rails = facts.nics(), need(facts.interfaces), facts.rails()
    backed = {nic: _backed_by(nic, known) for nic in nics}
    roce = [nic for nic in nics if LinkLayer.ETHERNET in nic.link_layers and nic.rate_gbps]
    mtus = {nic: max((known[name].mtu for name in backed[nic]), default=0) for nic in roce}
    for nic, mtu in mtus.items():
        if not backed[nic]:  # it may be in a pod
            continue
        kind = nic.model, nic.id in rails
        usual = median_high(m for n, m in mtus.items() if (n.model, n.id in rails) == kind)
        if 0 < mtu < usual:
            seen = f"its MTU is {mtu}, and that of its siblings {usual}"
            yield warn(seen, f"ip link set {backed[nic][0]} mtu {usual}", nic.name)
    pairs = [f"{'+'.join(names)} ({nic.name})" for nic, names in backed.items() if names]
    yield ok(f"RDMA-backed: {', '.join(pairs) or 'none'}")


def _backed_by(nic: Nic, known: Mapping[str, Interface]) -> list[str]:
    """Lists a NIC's own interfaces, then the bonds and VLANs on top of them."""
    names = [name for name in nic.netdevs if name in known]
    for name in names:
        uppers = (each for each in known.values() if name in each.lower)
        names += [u.name for u in uppers if u.name not in names and u.kind not in _TUNNELS]
    return names


def socket_ifname(facts: Facts) -> Findings:
    if not facts.machine.nics:
        facts.gpus()
    addresses, known = need(facts.addresses), need(facts.interfaces)
    up = [name for name in addresses.by_interface if name in known and known[name].up]
    usable = [
        name
        for name in up
        if not _NODE_LOCAL.match(name)
        and not _LOOPBACK_OR_DOCKER_BRIDGE.fullmatch(name)
        and known[name].kind not in _TUNNELS
        and not ipaddress.ip_address(addresses.by_interface[name]).is_link_local
    ]
    if not usable:
        yield fail("no interface can reach other nodes", "bring one up, with an IP address")
        return
    best = min(usable, key=lambda name: name not in addresses.default_routes)
    advice = f"on the host's network, set NCCL_SOCKET_IFNAME=={best}"
    if value := facts.nccl_env.get("NCCL_SOCKET_IFNAME"):
        chosen = nccl_selection(value, up)
    else:
        chosen = [name for name in up if name.startswith("ib")]
        chosen += [name for name in up if not name.startswith(_NCCL_PASSES_OVER)]
    if not chosen:
        yield fail(f"NCCL_SOCKET_IFNAME={value} matches no interface with an address", advice)
    elif chosen[0] not in usable:
        yield warn(f"NCCL would choose {chosen[0]}, which other nodes may not reach", advice)
    else:
        yield ok(f"NCCL would choose {chosen[0]}", advice)


def ib_hca(facts: Facts) -> Findings:
    nics, rails = facts.nics(), facts.rails()
    active = [(nic, port) for nic in nics for port in nic.ports if port.active]
    if all(nic.driver == "efa" for nic in nics):
        raise NotApplicable("EFA is reached through libfabric, not NCCL_IB_HCA")
    if not active:
        raise Skip("no port is active")
    if all(map(facts.near_nics, facts.machine.gpus)):
        active = [(nic, port) for nic, port in active if nic.id in rails] or active
    # One link layer, the one that carries most: NCCL cannot join the two kinds.
    gbps = defaultdict[LinkLayer | None, float](float)
    for _, port in active:
        gbps[port.link_layer] += port.rate_gbps
    layer = max(gbps, key=lambda each: gbps[each])
    best = ",".join(label(nic, port) for nic, port in active if port.link_layer is layer)
    advice = f"outside the plugin's pods, set NCCL_IB_HCA=={best}"
    if value := facts.nccl_env.get("NCCL_IB_HCA"):
        working = {nic.name: nic for nic in facts.machine.nics if any(p.active for p in nic.ports)}
        chosen = [working[name] for name in nccl_selection(value, working)]
        if not chosen:
            yield fail(f"NCCL_IB_HCA={value} matches no active NIC", advice)
        elif len({each for nic in chosen for each in nic.link_layers}) > 1:
            yield warn(f"NCCL_IB_HCA={value} mixes InfiniBand and Ethernet", advice)
    yield ok("there are active ports for NCCL", advice)
