"""The table of all checks. Each is a pure function from facts to findings.

A check calls `facts.gpus()` or `facts.nics()`, even for no value, to be skipped on a node without
such devices. It may end with `ok`, which is dropped if it has found anything else.

To add one, write it in the module for its topic and give it a row in CHECKS. The IDs are public,
and docs/reference.md lists them.
"""

from collections.abc import Callable
from dataclasses import dataclass

from devplugin.tools.doctor.checks import gpudirect, gpus, kubernetes, network, rdma
from devplugin.tools.doctor.facts import Facts
from devplugin.tools.doctor.report import (
    CheckFinding,
    CheckResult,
    CheckStatus,
    Findings,
    NotApplicable,
    Skip,
    grouped,
)

RDMA_PORTS, CUDA_START = "rdma.ports", "cuda.start"


@dataclass(frozen=True)
class Check:
    """One check: its public ID, its function, and its description in the docs."""

    id: str
    judge: Callable[[Facts], Findings]
    looks_for: str
    comes_late: bool = False
    """It may fail only because the node is still starting."""

    def run(self, facts: Facts) -> CheckResult:
        """Makes the check. A pass is kept only if there is no other finding."""
        found: list[CheckFinding] = []
        try:
            found.extend(self.judge(facts))  # what came before a Skip stays
        except Skip as reason:
            applies = not isinstance(reason, NotApplicable)
            found.append(CheckFinding(CheckStatus.SKIPPED, str(reason), applies=applies))
        findings = grouped([each for each in found if each.status is not CheckStatus.PASS] or found)
        return CheckResult(id=self.id, status=findings[0].status, findings=findings)


CHECKS = (
    Check(
        RDMA_PORTS,
        rdma.ports,
        "A port that is not active; a card with no driver.",
        comes_late=True,
    ),
    Check("rdma.rate", rdma.rates, "A NIC that is slower than most of its model."),
    Check(
        "rdma.link-layer",
        rdma.link_layers,
        "A GPU whose near NICs have another link layer than the other GPUs'.",
    ),
    Check("rdma.errors", rdma.error_counters, "High counts of link errors since boot."),
    Check(
        "rdma.gids",
        rdma.gids,
        "A RoCE port without a v2 GID that holds an IP address.",
        comes_late=True,
    ),
    Check(
        "rdma.device-nodes",
        rdma.device_nodes,
        "A missing `uverbs` or `rdma_cm` node.",
        comes_late=True,
    ),
    Check("rdma.memlock", rdma.memlock, "A limit on locked memory under 1 GiB."),
    Check(
        "rdma.netns", rdma.netns_mode, "Exclusive netns mode, with NICs that Multus does not move."
    ),
    Check(
        "net.interfaces",
        network.interfaces,
        "Which interfaces are RDMA-backed; a RoCE MTU below its siblings'.",
    ),
    Check(
        "net.socket-ifname",
        network.socket_ifname,
        "NCCL choosing a CNI's interface, or none. Advises a value.",
    ),
    Check(
        "net.ib-hca",
        network.ib_hca,
        "An `NCCL_IB_HCA` that matches nothing, or two link layers. Advises a value.",
    ),
    Check(
        "gpudirect.topology",
        gpudirect.topology,
        "A VM's flat PCI tree, without the provider's XML.",
    ),
    Check(
        "gpudirect.near-nic",
        gpudirect.near_nics,
        "A GPU with no NIC at PXB or nearer; on Grace, in its NUMA node.",
    ),
    Check(
        "gpudirect.pcie-link",
        gpudirect.pcie_links,
        "A link narrower than both its ends allow; a NIC's slow link.",
    ),
    Check(
        "gpudirect.acs",
        gpudirect.acs,
        "ACS redirection between a GPU and its near NICs, except on Grace and for Data Direct.",
    ),
    Check(
        "gpudirect.peer-memory",
        gpudirect.peer_memory,
        "Neither `nvidia_peermem` nor dma-buf.",
        comes_late=True,
    ),
    Check(
        "gpudirect.gdrdrv",
        gpudirect.gdrdrv,
        "GDRCopy asked for, or loaded, but not usable.",
        comes_late=True,
    ),
    Check(
        "gpu.driver", gpus.driver, "GPUs on the PCI bus that NVML does not list.", comes_late=True
    ),
    Check("gpu.faults", gpus.faults, "A lost GPU, ECC errors, row remapping, a pending reset."),
    Check(
        "gpu.nvlinks",
        gpus.nvlinks,
        "Fewer active NVLinks than another GPU of the product has.",
        comes_late=True,
    ),
    Check(
        "gpu.fabric",
        gpus.fabric,
        "A GPU that has not joined its fabric, or finds it unwell; several cliques.",
        comes_late=True,
    ),
    Check("gpu.imex", gpus.imex, "NVLink between nodes, without IMEX channel 0.", comes_late=True),
    Check(
        CUDA_START,
        gpus.cuda_start,
        "An error, crash or hang as CUDA starts. 802, 803 and 804 have their own advice.",
    ),
    Check("cuda.peer-access", gpus.peer_access, "Two GPUs that NVLink joins, without peer access."),
    Check(
        "kube.socket", kubernetes.socket, "A kubelet that takes no registrations.", comes_late=True
    ),
    Check(
        "kube.pod-resources",
        kubernetes.pod_resources,
        "A kubelet that does not list who holds what.",
        comes_late=True,
    ),
    Check(
        "kube.permissions",
        kubernetes.permissions,
        "A permission of the chart's that these credentials lack.",
    ),
    Check("kube.rivals", kubernetes.rivals, "Another plugin with one of our resource names."),
    Check("kube.nri", kubernetes.nri, "A plugin that cannot adjust containers as it is told to."),
    Check("kube.dev-char", kubernetes.char_links, "NVIDIA's nodes without links in `/dev/char`."),
    Check(
        "plugin.warnings",
        kubernetes.plugin_warnings,
        "Any other warning of discovery or the config.",
    ),
)
