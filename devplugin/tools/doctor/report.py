"""What `doctor -o json` prints. These shapes are public: fields may be added, never changed."""

from dataclasses import dataclass
from typing import Literal

from devplugin.model import LinkLayer
from devplugin.tools.doctor.findings import Finding, Status


@dataclass(frozen=True, kw_only=True)
class Result:
    id: str
    status: Status
    findings: list[Finding]
    """Gravest first, and never empty."""


@dataclass(frozen=True, kw_only=True)
class PortReport:
    nic: str
    port: int
    state: str
    physical_state: str
    link_layer: LinkLayer | None
    rate_gbps: float
    offered: bool


@dataclass(frozen=True, kw_only=True)
class Report:
    version: Literal[1] = 1
    time: str
    exit_code: int
    gpus: list[str]
    """Their products, in PCI order."""
    ports: list[PortReport]
    checks: list[Result]
