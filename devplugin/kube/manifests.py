"""Decodes a Pod from the API server. Fields that we do not read are skipped, never built."""

import math
import re
from decimal import Decimal

import msgspec

from devplugin.model import ContainerSpec, PodName, PodSpec, Role

_HOSTNAME = "kubernetes.io/hostname"
_SUFFIXES = {
    **{suffix: Decimal(1000) ** n for n, suffix in enumerate([*"num", "", *"kMGTPE"], -3)},
    **{f"{suffix}i": Decimal(1024) ** n for n, suffix in enumerate("KMGTPE", 1)},
}
_QUANTITY = re.compile(r"\+?(\d+\.?\d*|\.\d+)(?:[eE]([-+]?\d{1,3})|([numkMGTPE]|[KMGTPE]i))?")
_TOO_LARGE = 2**63


class _Annotations(msgspec.Struct):
    strategy: str | None = msgspec.field(name="devplugin/strategy", default=None)
    require: str = msgspec.field(name="devplugin/require", default="")
    rails: str = msgspec.field(name="devplugin/rails", default="")


class _Metadata(msgspec.Struct, rename="camel"):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    labels: dict[str, str] | None = None
    annotations: _Annotations | None = None
    deletion_timestamp: str | None = None


class _Resources(msgspec.Struct):
    limits: dict[str, str | float] | None = None


class _Variable(msgspec.Struct):
    name: str
    value: str | None = None


class _Container(msgspec.Struct, rename="camel"):
    name: str
    resources: _Resources | None = None
    restart_policy: str | None = None
    env: list[_Variable] | None = None

    def to_model(self, role: Role) -> ContainerSpec:
        limits = (self.resources.limits if self.resources else None) or {}
        counts = {name: quantity(str(n)) for name, n in limits.items() if _is_extended(name)}
        hcas = {variable.name: variable.value for variable in self.env or ()}.get("NCCL_IB_HCA")
        return ContainerSpec(
            name=self.name,
            role=role,
            wants={resource: count for resource, count in counts.items() if count},
            nccl_ib_hca=None if hcas is None or "$(" in hcas else hcas,
        )


class _Requirement(msgspec.Struct):
    key: str = ""
    operator: str = ""
    values: list[str] | None = None


class _Term(msgspec.Struct, rename="camel"):
    match_expressions: list[_Requirement] | None = None
    match_fields: list[_Requirement] | None = None


class _Terms(msgspec.Struct, rename="camel"):
    node_selector_terms: list[_Term] | None = None


class _NodeAffinity(msgspec.Struct):
    required: _Terms | None = msgspec.field(
        name="requiredDuringSchedulingIgnoredDuringExecution", default=None
    )


class _Affinity(msgspec.Struct, rename="camel"):
    node_affinity: _NodeAffinity | None = None


class _Spec(msgspec.Struct, rename="camel"):
    node_name: str = ""
    priority: int | None = None
    node_selector: dict[str, str] | None = None
    affinity: _Affinity | None = None
    init_containers: list[_Container] | None = None
    containers: list[_Container] | None = None


class _Status(msgspec.Struct, rename="camel"):
    phase: str = "Pending"
    start_time: str | None = None
    nominated_node_name: str = ""


class PodManifest(msgspec.Struct):
    """A Pod as the API server sends it. `to_model` gives what the rest of the code uses."""

    metadata: _Metadata
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)

    @property
    def is_pinned(self) -> bool:
        """Whether its spec leaves it one node at most."""
        spec = self.spec
        if spec.node_name or _HOSTNAME in (spec.node_selector or ()):
            return True
        affinity = spec.affinity.node_affinity if spec.affinity else None
        required = affinity.required if affinity else None
        terms = (required.node_selector_terms if required else None) or []
        if len(terms) != 1:
            return False
        return any(
            each.key in (_HOSTNAME, "metadata.name")
            and each.operator == "In"
            and len(each.values or ()) == 1
            for each in (*(terms[0].match_expressions or ()), *(terms[0].match_fields or ()))
        )

    def to_model(self) -> PodSpec:
        metadata, status = self.metadata, self.status
        annotations = metadata.annotations or _Annotations()
        first = [
            container.to_model(Role.SIDECAR if container.restart_policy == "Always" else Role.INIT)
            for container in self.spec.init_containers or ()
        ]
        return PodSpec(
            name=PodName(metadata.namespace, metadata.name),
            uid=metadata.uid,
            containers=(*first, *(app.to_model(Role.APP) for app in self.spec.containers or ())),
            awaiting_admission=status.phase == "Pending" and status.start_time is None,
            finished=status.phase in ("Succeeded", "Failed"),
            strategy=annotations.strategy,
            require=annotations.require,
            rails=annotations.rails,
            labels=metadata.labels or {},
            priority=self.spec.priority or 0,
        )


def quantity(text: str) -> int:
    """Parses a Kubernetes quantity such as `1k`, rounding up. Gives 0 if it is not valid."""
    if not (match := _QUANTITY.fullmatch(text.strip())):
        return 0
    number, exponent, suffix = match.groups()
    scale = Decimal(10) ** int(exponent) if exponent else _SUFFIXES[suffix or ""]
    amount = Decimal(number) * scale
    return math.ceil(amount) if amount < _TOO_LARGE else 0


def _is_extended(resource: str) -> bool:
    return "/" in resource and "kubernetes.io/" not in resource
