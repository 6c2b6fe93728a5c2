"""What the API server says of a pod and its claims, and the status that we write back.

The kubelet names only the claims. Their slots, their pod and its containers have to be fetched.
"""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from http import HTTPStatus
from typing import Literal
from urllib.parse import quote

import msgspec
from msgspec import Struct, field

from devplugin.kube import Api, ApiError
from devplugin.kube.manifests import PodManifest
from devplugin.kube.objects import Metadata
from devplugin.kube.pods import pod_path
from devplugin.model import Device, InputError, PodName, PodSpec
from devplugin.model.claims import DRIVER, ClaimedSlot, ClaimName, Slot
from devplugin.model.errors import decode_json

RESOURCE_API = "/apis/resource.k8s.io/v1"
_GET_SECONDS = 5
_STATUS_SECONDS = 2


class Claim(Struct, frozen=True, kw_only=True):
    """A ResourceClaim, as far as it concerns this driver."""

    name: ClaimName
    slots: tuple[ClaimedSlot, ...]
    consumers: Mapping[str, str]
    """The names of the pods that it is reserved for, by UID."""
    strategies: frozenset[str]
    class_strategies: frozenset[str]
    named: Mapping[Slot, str]
    """The IDs of the devices that we have named in its status."""


class Consumer(Struct, frozen=True):
    """The pod that claims are being prepared for."""

    spec: PodSpec
    uses: Mapping[str, set[tuple[str, str]]]
    """By container, the names of its claims, each with a request; or with "" for all of them."""
    variables: Mapping[str, frozenset[str]]
    """By container, the names in its own `env`."""


async def get_claim(api: Api, name: ClaimName) -> Claim | None:
    """Returns None if it is not allocated, or has another UID. Raises InputError or ApiError."""
    found = decode_json(await api.get(_path(name), {}, _GET_SECONDS), _ResourceClaim)
    if name.uid not in ("", found.metadata.uid) or not found.status.allocation:
        return None
    name, devices = name._replace(uid=found.metadata.uid), found.status.allocation.devices
    results = [result for result in devices.results if result.driver == DRIVER]
    if any(result.admin_access for result in results):
        raise InputError(f"claim {name.name}: a slot is no device, so adminAccess cannot show one")
    private = any(owner.get("kind") == "Pod" for owner in found.metadata.owner_references)
    return Claim(
        name=name,
        # A container names a request without the subrequest that the scheduler settled on.
        slots=tuple(
            ClaimedSlot(name, each.request.partition("/")[0], Slot(each.pool, each.device), private)
            for each in results
        ),
        consumers={c.uid: c.name for c in found.status.reserved_for if c.resource == "pods"},
        strategies=frozenset(_strategies(name, devices.config, "FromClaim")),
        class_strategies=frozenset(_strategies(name, devices.config, "FromClass")),
        named={
            Slot(each.pool, each.device): str(each.data.get("id"))
            for each in found.status.devices
            if each.driver == DRIVER and isinstance(each.data, dict)
        },
    )


async def get_consumer(api: Api, claims: Sequence[Claim]) -> Consumer | None:
    """The first pod for which all these claims are reserved, if any is. Raises ApiError."""
    uids = [uid for uid in claims[0].consumers if all(uid in each.consumers for each in claims)]
    for uid in uids:
        name = PodName(claims[0].name.namespace, claims[0].consumers[uid])
        try:
            return _consumer(await api.get(pod_path(name), {}, _GET_SECONDS))
        except ApiError as error:
            if error.code != HTTPStatus.NOT_FOUND or uid == uids[-1]:
                raise  # else it is gone, and the call is for another that shares the claims
    return None


async def promised_slots(api: Api) -> set[Slot]:
    """The slots of the claims of this node's pods that have yet to start. Raises ApiError."""
    selector = f"spec.nodeName={api.node_name},status.phase=Pending"
    query = {"fieldSelector": selector, "resourceVersion": "0"}  # from the server's cache
    pods = decode_json(await api.get("/api/v1/pods", query, _GET_SECONDS), _Pods).items or ()
    slots: set[Slot] = set()
    for namespace, name in {
        (p.metadata.namespace, n) for p in pods for n in p.claims.values() if n
    }:
        with contextlib.suppress(InputError):  # it will be refused, and so needs no device
            claim = await get_claim(api, ClaimName(namespace, name, uid=""))
            slots.update(each.slot for each in (claim.slots if claim else ()))
    return slots


def _consumer(text: bytes) -> Consumer:
    pod = decode_json(text, _Pod)
    containers, names = (*pod.spec.init_containers, *pod.spec.containers), pod.claims
    variables = {each.name: frozenset(v.name for v in each.env) for each in containers}
    uses = {
        each.name: {(names.get(use.name, ""), use.request) for use in each.resources.claims}
        for each in containers
    }
    of_limits = pod.status.extended_resource_claim_status
    for mapping in of_limits.request_mappings:
        use = of_limits.resource_claim_name, mapping.request_name
        uses.setdefault(mapping.container_name, set()).add(use)
    return Consumer(decode_json(text, PodManifest).to_model(), uses, variables)


async def write_status(api: Api, name: ClaimName, devices: Mapping[Slot, Device]) -> None:
    """Names the device behind each slot in the claim's status. Raises ApiError or TimeoutError."""
    entries = [
        {
            "driver": DRIVER,
            "pool": slot.pool,
            "device": slot.name,
            "data": {"version": 1, "id": device.id, "name": device.name},
        }
        for slot, device in devices.items()
    ]
    ours = {
        "apiVersion": RESOURCE_API.removeprefix("/apis/"),
        "kind": "ResourceClaim",
        "metadata": {"name": name.name, "uid": name.uid},
        "status": {"devices": entries},
    }
    async with asyncio.timeout(_STATUS_SECONDS):
        await api.apply(f"{_path(name)}/status", ours, _STATUS_SECONDS)


def _path(name: ClaimName) -> str:
    namespace, claim = (quote(part, safe="") for part in name[:2])
    return f"{RESOURCE_API}/namespaces/{namespace}/resourceclaims/{claim}"


def _strategies(name: ClaimName, configs: Sequence["_Config"], source: str) -> Iterator[str]:
    """Each strategy that our opaque parameters from this source name."""
    for config in configs:
        if config.source == source and config.opaque and config.opaque.driver == DRIVER:
            try:
                parameters = decode_json(config.opaque.parameters, _Parameters)
            except msgspec.DecodeError as error:
                valid = "write `parameters: {strategy: NAME}`"
                raise InputError(f"claim {name.name}: {error}; {valid}") from None
            if parameters.strategy:
                yield parameters.strategy.lower()


class _Parameters(Struct, forbid_unknown_fields=True):
    version: Literal[1] = 1
    strategy: str = ""


class _Opaque(Struct):
    driver: str
    parameters: msgspec.Raw


class _Config(Struct):
    source: str
    opaque: _Opaque | None = None


class _Result(Struct, rename="camel"):
    request: str
    driver: str
    pool: str
    device: str
    admin_access: bool | None = None


class _Devices(Struct):
    results: list[_Result] = []
    config: list[_Config] = []


class _Allocation(Struct):
    devices: _Devices = field(default_factory=_Devices)


class _Reservation(Struct):
    resource: str
    name: str
    uid: str


class _DeviceStatus(Struct):
    driver: str
    pool: str
    device: str
    data: object = None


class _ClaimStatus(Struct, rename="camel"):
    devices: list[_DeviceStatus] = []
    allocation: _Allocation | None = None
    reserved_for: list[_Reservation] = []


class _ResourceClaim(Struct):
    metadata: Metadata
    status: _ClaimStatus = field(default_factory=_ClaimStatus)


class _Use(Struct):
    name: str
    request: str = ""


class _Resources(Struct):
    claims: list[_Use] = []


class _Variable(Struct):
    name: str


class _Container(Struct):
    name: str
    env: list[_Variable] = []
    resources: _Resources = field(default_factory=_Resources)


class _PodClaim(Struct, rename="camel"):
    name: str
    resource_claim_name: str = ""


class _PodSpec(Struct, rename="camel"):
    init_containers: list[_Container] = []
    containers: list[_Container] = []
    resource_claims: list[_PodClaim] = []


class _Mapping(Struct, rename="camel"):
    container_name: str
    request_name: str


class _ClaimOfLimits(Struct, rename="camel"):
    """The one claim that the scheduler makes of a pod's plain limits."""

    resource_claim_name: str = ""
    request_mappings: list[_Mapping] = []


class _PodStatus(Struct, rename="camel"):
    resource_claim_statuses: list[_PodClaim] = []
    extended_resource_claim_status: _ClaimOfLimits = field(default_factory=_ClaimOfLimits)


class _Namespaced(Struct):
    namespace: str = ""


class _Pod(Struct):
    metadata: _Namespaced
    spec: _PodSpec
    status: _PodStatus = field(default_factory=_PodStatus)

    @property
    def claims(self) -> dict[str, str]:
        """The ResourceClaim behind each name in the spec, and under "" that of its limits."""
        entries = (*self.spec.resource_claims, *self.status.resource_claim_statuses)
        of_limits = self.status.extended_resource_claim_status.resource_claim_name
        return {"": of_limits} | {entry.name: entry.resource_claim_name for entry in entries}


class _Pods(Struct):
    items: list[_Pod] | None = None
