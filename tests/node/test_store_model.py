"""A seeded random walk of a node, against the real store, state, allocator and state folder.

Only the kubelet and the API server are models. They restart, lag, fail, and give empty, stale and
slow lists. Two things must hold: no device that one pod has exclusively goes to another, and once
the sources are well again nothing is withheld for a pod that has gone.
"""

import asyncio
import contextlib
import itertools
import json
import os
import random
import time
from dataclasses import dataclass, field, replace
from unittest.mock import Mock

import pytest
from msgspec import structs

from devplugin.frontends.deviceplugin.allocator import Allocator
from devplugin.frontends.deviceplugin.identify import Identifier
from devplugin.frontends.deviceplugin.service import Refused
from devplugin.kube.podresources import Unavailable
from devplugin.model import ContainerSpec, PodName, PodSpec, Role, Snapshot
from devplugin.node.config_source import LoadedConfig
from devplugin.node.sandbox import Sandbox
from devplugin.node.state import Node
from devplugin.node.store import AllocationStore
from devplugin.node.timeouts import NodeTimeouts
from devplugin.topology.builtin import MACHINES
from tests.support.machines import by_name
from tests.support.plugin import GPU

SEEDS = range(int(os.environ.get("STORE_WALKS", 48)))
STEPS = 80
MACHINE = by_name(MACHINES["gb200"]())
# Any two lists are far enough apart to end a record. No time limit runs out by itself.
TIMEOUTS = NodeTimeouts(absence_seconds=1e-9, disk_seconds=60, first_list_seconds=60)
CONFIGS = [
    LoadedConfig.parse(json.dumps(config), "config")
    for config in (
        {"version": 1},
        {"gpus": {"timeSlicing": {"replicas": 2}}},
        {"gpus": {"resource": "example.com/gpu"}, "nics": {"pools": {"resource": "rdma/other"}}},
        {"nics": {"pools": {"mode": "pool", "shares": 3}}},
        {"nics": {"pools": {"mode": "shared", "shares": 2}}},
        {"nics": {"pools": [], "accompany": {"enabled": True}}},
    )
]


@dataclass
class Pod:
    spec: PodSpec
    ids: dict = field(default_factory=dict)  # by container, then by resource
    devices: set = field(default_factory=set)

    def holds(self, resource):
        return {each for held in self.ids.values() for each in held.get(resource, ())}

    @property
    def exclusive(self):
        ids = (each for held in self.ids.values() for ids in held.values() for each in ids)
        return MACHINE.devices.keys() & ids


class KubeletModel:
    """What the store sees of a kubelet, in the place of `PodResources`."""

    def __init__(self):
        self.pods, self.devices = {}, {}
        self.settled = True
        self.answers = "truly"
        self.delivery = None

    def is_mounted(self):
        return True

    def started(self):
        return 0 if self.settled else time.time()

    async def list(self, seconds, bystanders):
        if self.answers == "never":
            raise Unavailable("unreachable")
        listing = {
            name: {
                each.name: dict(pod.ids.get(each.name, {}))
                for each in pod.spec.containers
                if each.role is not Role.INIT
            }
            for name, pod in self.pods.items()
            if self.answers != "emptily"
        }
        if delivery := self.delivery:  # it is true now, and stale when it arrives
            self.delivery = None
            await delivery.wait()
        return listing


class ApiModel:
    """One instance's view of the API server, in the place of `Pods`. Its watch lags until told."""

    def __init__(self, truth, away=False):
        self.truth, self.specs, self.away = truth, {}, away
        self.tried = asyncio.Event()
        self.tried.set()
        self.watch, self.without_devices = self, set()
        self.catch_up()

    @property
    def current(self):
        return self.tried.is_set() and not self.away

    def catch_up(self):
        if not self.away:
            self.specs.clear()
            self.specs.update(self.truth)

    async def fetch(self, names, seconds):
        if not self.away:
            self.specs.update({name: self.truth[name] for name in names if name in self.truth})
        return True

    async def gone(self, pods, seconds):
        known = {spec.uid for spec in (*self.specs.values(), *self.truth.values())}
        return frozenset() if self.away else frozenset(pods.keys() - known)


class Instance:
    def __init__(self, walk):
        self.api = ApiModel(walk.specs, walk.api_away) if walk.has_api else None
        self.store = AllocationStore(walk.state_dir, walk.kubelet, self.api, TIMEOUTS)
        no_faults = Mock(boot_id="", faults=None)
        self.node = Node(walk.config, self.store, no_faults, TIMEOUTS, None)
        identifier = Identifier(self.store, self.api, TIMEOUTS)
        self.allocator = Allocator(
            self.node, self.store, identifier, Sandbox(1), Mock(), TIMEOUTS, set
        )

    async def start(self):
        await self.store.__aenter__()
        with contextlib.suppress(Unavailable):
            await self.store.list(1)
        self.node.observe(Snapshot(machine=MACHINE, described=True))
        return self

    @property
    def offered(self):
        state = self.node.state
        return {
            resource: {entry.id for entry in entries if entry.healthy}
            for resource, entries in state.device_lists().items()
            if resource not in state.unverified
        }


class Walk:
    """Each `do_` method is one kind of step."""

    def __init__(self, seed, state_dir):
        self.rng, self.state_dir, self.has_api = random.Random(seed), state_dir, seed % 3 > 0
        self.kubelet, self.specs, self.config = KubeletModel(), {}, self.rng.choice(CONFIGS)
        self.instances, self.ended, self.slow_lists = [], [], []
        self.uids, self.api_away = itertools.count(), False

    async def run(self):
        foreign = self.new_pod([ContainerSpec(name="main", wants={GPU: 1})])
        foreign.ids, foreign.devices = {"main": {GPU: frozenset({"GPU1"})}}, {"GPU1"}
        self.now_runs(foreign)
        self.kubelet.answers = self.rng.choice(["truly", "never", *["emptily"] * self.has_api])
        self.kubelet.settled = self.kubelet.answers != "emptily"
        await self.do_start_another_instance()
        steps = [getattr(self, name) for name in dir(self) if name.startswith("do_")]
        steps += [self.do_admit] * 6 + [self.do_end_a_pod, self.do_poll, self.do_recover] * 2
        try:
            for _ in range(STEPS):
                await self.rng.choice(steps)()
            await self.check_that_all_returns()
        finally:
            for instance in self.instances + self.ended:
                await instance.store.__aexit__()

    def new_pod(self, containers):
        names = (PodName("default", f"pod-{n}") for n in itertools.count())
        name = next(name for name in names if name not in self.kubelet.pods)  # names come again
        spec = PodSpec(name=name, uid=f"uid-{next(self.uids)}", containers=tuple(containers))
        self.specs[name], self.kubelet.pods[name] = spec, Pod(spec)
        return self.kubelet.pods[name]

    def now_runs(self, pod):
        self.specs[pod.spec.name] = replace(pod.spec, awaiting_admission=False)

    def remove(self, name):
        del self.kubelet.pods[name], self.specs[name]

    async def do_admit(self):
        rng, kubelet, instance = self.rng, self.kubelet, self.instances[-1]
        if not kubelet.devices or rng.random() < 0.8:  # or else it has an outdated device list
            kubelet.devices = instance.offered
        if not kubelet.devices or kubelet.answers == "emptily" or self.api_away:
            return
        chosen = rng.sample(sorted(kubelet.devices), rng.randint(1, len(kubelet.devices)))
        containers = [ContainerSpec(name="main", wants=dict.fromkeys(chosen, 1))]
        # With neither source, nothing can tell whose an init container's devices are.
        if rng.random() < 0.3 and (kubelet.answers == "truly" or self.has_api):
            containers.insert(0, ContainerSpec(name="init", role=Role.INIT, wants={chosen[0]: 2}))
            if self.has_api and rng.random() < 0.5:  # no list will ever show a trace of them
                containers[1] = structs.replace(containers[1], wants=dict.fromkeys(chosen[1:], 1))
        pod = self.new_pod(containers)
        if instance.api and (kubelet.answers == "never" or rng.random() < 0.7):
            instance.api.catch_up()
        try:
            for container in containers:
                for resource, size in container.wants.items():
                    await self.allocate(instance.allocator, pod, container.name, resource, size)
        except Refused:
            self.remove(pod.spec.name)
            return
        self.now_runs(pod)
        for other in kubelet.pods.values():
            twice = (pod.exclusive & other.devices) | (other.exclusive & pod.devices)
            assert other is pod or not twice, f"{pod} and {other}"

    async def allocate(self, allocator, pod, container, resource, size):
        held = {each for other in self.kubelet.pods.values() for each in other.holds(resource)}
        free = sorted(self.kubelet.devices[resource] - held)
        if ids := sorted(pod.holds(resource))[:size]:
            pass  # an init container's are reused without GetPreferredAllocation
        elif len(free) < size:
            raise Refused
        else:
            # A List during an Allocate can make a kubelet offer a running pod's IDs.
            ours = self.instances[-1].api.specs if self.has_api else {}
            forgotten = {
                each
                for name, other in self.kubelet.pods.items()
                if ours.get(name) == self.specs[name]
                and other is not pod
                and self.rng.random() < 0.1
                for each in other.holds(resource) & self.kubelet.devices[resource]
            }
            ids = await allocator.prefer(resource, [*free, *sorted(forgotten)], [], size)
            if forgotten.intersection(ids):
                raise Refused  # every free ID clashed, which Allocate would have refused
        env = (await allocator.allocate(resource, ids)).env
        pod.ids.setdefault(container, {})[resource] = frozenset(ids)
        named = ",".join(
            env.get(n, "") for n in ("NVIDIA_VISIBLE_DEVICES", "DEVPLUGIN_RDMA_DEVICES")
        )
        pod.devices |= MACHINE.devices.keys() & {
            *named.split(","),
            *(i.split("::")[0] for i in ids),
        }

    async def do_end_a_pod(self):
        if self.kubelet.pods:
            self.remove(self.rng.choice(sorted(self.kubelet.pods)))

    async def do_change_the_mode(self):
        self.config = self.rng.choice(CONFIGS)
        for instance in self.instances:
            instance.node.configure(self.config)

    async def do_start_another_instance(self):
        if len(self.instances) < 2:
            self.instances.append(await Instance(self).start())
            self.kubelet.devices = {}  # it registers, and sends its list

    async def do_kill_an_instance(self):
        self.ended.append(self.instances.pop(self.rng.randrange(len(self.instances))))
        self.kubelet.devices = {}
        if not self.instances:
            await self.do_start_another_instance()

    async def do_restart_the_kubelet(self):
        self.kubelet.settled, self.kubelet.answers, self.kubelet.devices = False, "emptily", {}

    async def do_break_the_list(self):
        if self.kubelet.answers == "truly":
            self.kubelet.answers = "never"

    async def do_lose_the_api_server(self):
        self.set_api_away(self.has_api)
        if self.has_api and self.kubelet.answers == "emptily":
            self.kubelet.settled = True  # it hears of no pods, however long it waits

    def set_api_away(self, away):
        was_away, self.api_away = self.api_away, away
        for api in (instance.api for instance in self.instances if instance.api):
            api.away = away
            if was_away:
                api.catch_up()

    async def do_recover(self):
        self.set_api_away(False)
        self.kubelet.settled = self.kubelet.answers != "emptily"
        self.kubelet.answers = "truly"

    async def do_give_one_empty_list(self):
        if self.kubelet.answers == "truly" and not self.slow_lists:
            store = self.rng.choice(self.instances).store
            for self.kubelet.answers in "truly", "emptily", "truly":
                await store.reconcile()

    async def do_poll(self):
        instance = self.rng.choice(self.instances)
        if instance.api and self.rng.random() < 0.7:
            instance.api.catch_up()
        await instance.store.reconcile()
        await instance.store.save()

    async def do_ask_for_a_slow_list(self):
        if self.kubelet.answers != "never":
            delivery = self.kubelet.delivery = asyncio.Event()
            asking = asyncio.create_task(self.rng.choice(self.instances).store.reconcile())
            self.slow_lists.append((delivery, asking))
            while self.kubelet.delivery:  # noqa: ASYNC110
                await asyncio.sleep(0)

    async def do_deliver_a_slow_list(self):
        if self.slow_lists:
            delivery, asking = self.slow_lists.pop(self.rng.randrange(len(self.slow_lists)))
            delivery.set()
            await asking

    async def check_that_all_returns(self):
        while self.slow_lists:
            await self.do_deliver_a_slow_list()
        self.kubelet.settled, self.kubelet.answers = True, "truly"
        self.set_api_away(False)
        for name in list(self.kubelet.pods):
            self.remove(name)
        for instance in self.instances * 4:
            if instance.api:
                instance.api.catch_up()
            await instance.store.reconcile()
            await instance.store.save()
        for instance in self.instances:
            state = instance.node.state
            assert not state.allocations.records
            assert instance.offered == {
                r: a.entries.keys() for r, a in state.resources.advertised.items()
            }


@pytest.mark.parametrize("seed", SEEDS)
def test_no_device_gets_two_holders_and_none_is_withheld_for_good(seed, tmp_path, caplog):
    asyncio.run(Walk(seed, tmp_path).run())
    assert "Cannot tell which container" not in caplog.text
