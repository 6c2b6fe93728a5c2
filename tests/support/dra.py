"""The daemon under `--api dra`, with just enough of a scheduler, an API server and a kubelet."""

import contextlib
import json
from http import HTTPStatus

from devplugin.frontends.dra import dra_pb2 as pb
from devplugin.kube import podresources_pb2
from devplugin.system.sockets import dial, is_dead
from devplugin.tools.simulator import ApiServer, Kubelet
from tests.support.daemon import bench
from tests.support.plugin import GPU, NIC, eventually

API = "/apis/resource.k8s.io/v1"
SLICES, CLAIMS = f"{API}/resourceslices", f"{API}/namespaces/default/resourceclaims"
PODS = "/api/v1/namespaces/default/pods"
PLUGIN = "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin"
RAILS = {"nics": {"include": ["rails"]}}


class ClaimsApi(ApiServer):
    def __init__(self, kubeconfig):
        super().__init__(kubeconfig)
        self.slices, self.documents = {}, {}
        self.label_node({})

    def slots(self, resource):
        return [
            (each["spec"]["pool"]["name"], device["name"])
            for each in self.slices.values()
            for device in each["spec"]["devices"]
            if device["attributes"]["resource"] == {"string": resource}
        ]

    def wipe_slices(self):
        while self.slices:
            self._publish(SLICES, "DELETED", self.slices.popitem()[1])

    def _answer(self, method, path, query, sent):
        if path in self.documents:
            return HTTPStatus.OK, json.dumps(self.documents[path]).encode()
        if path.removesuffix("/status") in self.documents:
            self.documents[path.removesuffix("/status")]["status"] |= json.loads(sent)["status"]
            return HTTPStatus.OK, b"{}"
        if "status.phase=Pending" in query.get("fieldSelector", ""):
            pods = [each for at, each in self.documents.items() if "/pods/" in at]
            return HTTPStatus.OK, json.dumps({"items": pods}).encode()
        if path.startswith(CLAIMS):
            return HTTPStatus.NOT_FOUND, b"{}"
        if not path.startswith(SLICES):
            return super()._answer(method, path, query, sent)
        if method != "GET":
            self.writes.append((method, SLICES))
            return self.write_refusal or self._write_slice(method, path, json.loads(sent)), b"{}"
        version = {"resourceVersion": str(len(self._events))}
        listed = {"metadata": version, "items": list(self.slices.values())}
        return HTTPStatus.OK, None if "watch" in query else json.dumps(listed).encode()

    def _write_slice(self, method, path, body):
        metadata = body.get("metadata") or body["preconditions"]
        name = metadata["name"] if method == "POST" else path.rpartition("/")[2]
        old = self.slices.get(name, {"metadata": {}})["metadata"]
        if old.get("resourceVersion") != metadata.get("resourceVersion"):
            return HTTPStatus.CONFLICT
        if method == "DELETE":
            self._publish(SLICES, "DELETED", self.slices.pop(name))
        else:
            self.slices[name] = body | {"metadata": old | metadata}
            self._publish(SLICES, "MODIFIED", self.slices[name])
        return HTTPStatus.OK


class ClaimsKubelet(Kubelet):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.prepared = {}
        """By pod, each claim's name with the names of its devices."""
        self.driver = "devplugin"

    async def _list(self, *arguments):
        answer = podresources_pb2.ListPodResourcesResponse.FromString(
            await super()._list(*arguments)
        )
        for name, claims in self.prepared.items():
            pod = podresources_pb2.PodResources(name=name, namespace="default")
            container = pod.containers.add(name="main")
            for claim, devices in claims.items():
                listed = container.dynamic_resources.add(claim_name=claim).claim_resources
                for device in devices:
                    listed.add(driver_name=self.driver, device_name=device)
            answer.pod_resources.append(pod.SerializeToString())
        return answer.SerializeToString()


class Refusal(Exception):
    pass


class DraNode:
    """Plays the scheduler and the kubelet. Anything else is its `Bench`'s."""

    def __init__(self, made):
        self._bench, self.registry = made, made.root / "plugins_registry"
        self.registry.mkdir()

    def __getattr__(self, name):
        return getattr(self._bench, name)

    def sockets(self):
        return sorted(path for path in self.registry.iterdir() if not is_dead(path))

    @contextlib.asynccontextmanager
    async def driver(self, hardware=None, dra=True, **options):
        """Serves, and yields its socket once that is registered."""
        before = self.sockets()
        async with self.serving(hardware, dra=dra, **options):
            await eventually(lambda: set(self.sockets()) - set(before))
            [socket] = set(self.sockets()) - set(before)
            await self.register(socket)
            yield socket

    async def register(self, socket, error=""):
        status = pb.RegistrationStatus(plugin_registered=not error, error=error)
        await self.call("/pluginregistration.Registration/NotifyRegistrationStatus", status, socket)

    async def call(self, method, request, socket=None):
        async with dial(socket or self.sockets()[0]) as channel:
            return await channel.unary_unary(method)(request.SerializeToString())

    async def until_slots(self, gpus, nics):
        await eventually(lambda: [len(self.api.slots(r)) for r in (GPU, NIC)] == [gpus, nics])

    def claim(self, name, gpus=0, nics=0, shared=False, config=(), **result):
        """Allocates the first free slots. `config` has pairs of a source and its parameters."""
        allocations = (d["status"].get("allocation") for d in self.api.documents.values())
        taken = {
            (r["pool"], r["device"]) for a in allocations if a for r in a["devices"]["results"]
        }
        results = []
        for request, resource, count in ("gpus", GPU, gpus), ("nics", NIC, nics):
            free = [slot for slot in self.api.slots(resource) if slot not in taken]
            assert len(free) >= count, f"{name} is unschedulable"
            results += (
                {"request": request, "driver": "devplugin", "pool": pool, "device": slot, **result}
                for pool, slot in free[:count]
            )
        results.append({"request": "x", "driver": "other.invalid", "pool": "p", "device": "d"})
        opaque = [
            {"source": source, "opaque": {"driver": "devplugin", "parameters": parameters}}
            for source, parameters in config
        ]
        owners = [] if shared else [{"kind": "Pod"}]
        self.api.documents[f"{CLAIMS}/{name}"] = {
            "metadata": {"uid": f"uid-{name}", "ownerReferences": owners},
            "status": {"allocation": {"devices": {"results": results, "config": opaque}}},
        }
        return name

    def pod(self, name, strategy=None, **uses):
        """Each container is a keyword, with its claims as `claim` or `claim/request`."""
        containers = {"containers": [], "initContainers": []}
        for container, used in uses.items():
            claims = [dict(zip(("name", "request"), u.split("/"), strict=False)) for u in used]
            kind = "initContainers" if container == "init" else "containers"
            containers[kind].append({"name": container, "resources": {"claims": claims}})
        claims = sorted({each.partition("/")[0] for used in uses.values() for each in used})
        metadata = {"namespace": "default", "name": name, "uid": name}
        self.api.documents[f"{PODS}/{name}"] = {
            "metadata": metadata | {"annotations": {"devplugin/strategy": strategy}},
            "spec": containers
            | {"resourceClaims": [{"name": c, "resourceClaimName": c} for c in claims]},
            "status": {},
        }
        for claim in claims:
            reserved = self.api.documents[f"{CLAIMS}/{claim}"]["status"].setdefault(
                "reservedFor", []
            )
            reserved.append({"resource": "pods", "name": name, "uid": name})
        return claims

    async def prepare(self, *claims, socket=None):
        """Returns each claim's devices, as the answer has them."""
        answer = await self.call(f"{PLUGIN}/NodePrepareResources", _request(claims), socket)
        by_uid = pb.PrepareResponse.FromString(answer).claims
        assert set(by_uid) == {f"uid-{claim}" for claim in claims}
        if errors := {each.error for each in by_uid.values()} - {""}:
            raise Refusal(*errors)
        return {claim: list(by_uid[f"uid-{claim}"].devices) for claim in claims}

    async def run(self, name, socket=None, strategy=None, **claim):
        """Starts a pod with one claim, both of this name, and returns the names of its devices."""
        self.pod(name, strategy, main=[self.claim(name, **claim)])
        devices = (await self.prepare(name, socket=socket))[name]
        self.kubelet.prepared[name] = {name: [device.device_name for device in devices]}
        return set(self.kubelet.prepared[name][name])

    def force_delete(self, name):
        del self.api.documents[f"{CLAIMS}/{name}"]
        self.api.documents.pop(f"{PODS}/{name}", None)
        self.kubelet.prepared.pop(name, None)

    async def unprepare(self, name, socket=None):
        answer = await self.call(f"{PLUGIN}/NodeUnprepareResources", _request([name]), socket)
        assert dict(pb.UnprepareResponse.FromString(answer).claims) == {
            f"uid-{name}": pb.UnpreparedClaim()
        }

    async def end(self, name, socket=None):
        self.force_delete(name)
        await self.unprepare(name, socket)

    async def health(self):
        """Whether each device is healthy, by the first message of the stream."""
        async with dial(self.sockets()[0]) as channel:
            stream = channel.unary_stream("/v1alpha1.DRAResourceHealth/NodeWatchResources")(b"")
            devices = pb.HealthResponse.FromString(await stream.read()).devices
        return {each.device.device_name: each.health == each.HEALTHY for each in devices}

    def edits(self, device):
        """What our spec has for one device of an answer."""
        specs = [json.loads(path.read_text()) for path in self.root.glob("cdi/devplugin-claim-*")]
        found = {
            f"{s['kind']}={d['name']}": d["containerEdits"] for s in specs for d in s["devices"]
        }
        return found[device.cdi_device_ids[0]]

    def env(self, *devices):
        """The variables of a container with these devices, whichever the runtime takes last."""
        found = [tuple(each.split("=", 1)) for d in devices for each in self.edits(d)["env"]]
        assert len(set(found)) == len(dict(found)), f"it depends on their order: {found}"
        return dict(found)


def _request(claims):
    named = (pb.Claim(namespace="default", name=name, uid=f"uid-{name}") for name in claims)
    return pb.ClaimsRequest(claims=named)


@contextlib.asynccontextmanager
async def dra_bench(machine="hgx-h100", config=RAILS):
    async with bench(machine, config, ClaimsApi, ClaimsKubelet) as made:
        yield DraNode(made)


@contextlib.asynccontextmanager
async def dra_node(**options):
    async with dra_bench() as n, n.driver(**options):
        await n.until_slots(8, 8)
        yield n
