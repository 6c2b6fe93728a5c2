import asyncio
import contextlib
import json
import logging
import random
import re
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from devplugin.extender.server import ExtenderLimits, serve
from devplugin.topology.builtin import MACHINES
from tests.support.cluster import (
    NODES,
    PODS,
    Plugin,
    busy,
    client,
    cluster,
    extender_process,
    node_manifest,
    pod_manifest,
)
from tests.support.plugin import GPU, NIC, eventually, in_loop, running

SPLIT, WHOLE = (0, 1, 4, 5), (0, 1, 2, 3)
FOUR = pod_manifest("four", 4, 4, require="same-numa")
LONG_AGO = "2000-01-01T00:00:00Z"
PATIENT = ExtenderLimits(lookup_seconds=30, binding_seconds=30, judging_seconds=30, node_seconds=30)
NO_WAIT = replace(PATIENT, binding_seconds=0)


@pytest.fixture
def scheduling(caplog):
    caplog.set_level(logging.INFO)

    @contextlib.asynccontextmanager
    async def start(*pods, limits=PATIENT, **nodes):
        async with cluster(**nodes) as made:
            for each in pods:
                made.put(each)
            async with running(serve(("127.0.0.1", 0), made.kubeconfig, limits)):
                await eventually(lambda: "Listening on" in caplog.text)
                port = re.search(r"Listening on \S+:(\d+)", caplog.text)[1]
                async with client(port, made) as extender:
                    yield extender

    return start


async def until_passed(extender, manifest, expected):
    while await extender.passed(manifest) != expected:  # noqa: ASYNC110
        await asyncio.sleep(0.002)


@in_loop
async def test_the_command_ranks_by_quality_and_then_by_least_fragmentation():
    nodes = {"split": busy(*SPLIT), "idle": Plugin(), "whole": busy(*WHOLE), "silent": None}
    async with cluster(**nodes) as made, extender_process(made) as (process, extender):
        scores = await extender.scores(pod_manifest("p", 4, 4))
        assert scores == {"whole": 10, "idle": 9, "silent": 5, "split": 4}
        scores = await extender.scores(pod_manifest("p", 2, 2))
        assert scores == {"split": 10, "whole": 9, "idle": 8, "silent": 5}
        assert (
            'call_seconds_count{call="prioritize"} 2' in (await extender.http.get("/metrics")).text
        )
        process.terminate()
        assert await process.wait() == 0


@in_loop
async def test_every_nic_counts_in_the_scores(scheduling):
    nics = [nic.name for nic in MACHINES["aws-p5"]().nics]
    nodes = {
        "idle": Plugin("aws-p5"),
        "three-each": Plugin("aws-p5", held={"": {NIC: nics[::4]}}),
    }
    async with scheduling(**nodes) as extender:
        assert await extender.scores(pod_manifest("p", 1, 4)) == {"idle": 10, "three-each": 4}
        # Without NICs of its own, a pod should take a GPU that strands the fewest.
        assert await extender.scores(pod_manifest("p", 1)) == {"idle": 9, "three-each": 10}


@pytest.mark.parametrize(
    ("manifest", "good", "bad", "reason"),
    [
        (FOUR, busy(*WHOLE), busy(*SPLIT), "requires same-numa"),
        (FOUR, Plugin(sick=("GPU0",)), Plugin(sick=("GPU0", "mlx5_8")), "requires same-numa"),
        (
            pod_manifest("p", 2, require=" NVLink,\t"),
            busy(0, 1, 4, machine="pcie-bridged"),
            busy(0, 1, 4, 5, machine="pcie-bridged"),
            "requires nvlink",
        ),
        (
            pod_manifest("p", 1, 1, require="gpudirect"),
            Plugin(),
            Plugin(config="nics: {include: {linkLayer: ethernet}}"),
            "requires gpudirect",
        ),
        (
            pod_manifest("p", 3),
            busy(*SPLIT, policy="best-effort"),
            busy(*SPLIT, policy="single-numa-node"),
            "the topology manager (single-numa-node) would reject",
        ),
        (
            pod_manifest("p", limits={"devplugin/gpu-memory": 81}),
            Plugin("gb200", "gpus: {memory: {devices: '*'}}"),
            Plugin(config="gpus: {memory: {devices: '*'}}"),
            "no single GPU has room",
        ),
    ],
)
@in_loop
async def test_a_node_is_dropped_with_the_reason(scheduling, manifest, good, bad, reason):
    async with scheduling(good=good, bad=bad) as extender:
        assert await extender.passed(manifest) == ["good"]
        assert reason in (await extender.refused(manifest))["bad"]


@in_loop
async def test_a_misspelled_requirement_keeps_the_pod_waiting(scheduling):
    async with scheduling(a=Plugin(), b=None) as extender:
        refused = await extender.refused(pod_manifest("p", 1, require="nvlnk"))
        assert refused["a"] == refused["b"]
        assert "did you mean 'nvlink'" in refused["a"]


@in_loop
async def test_what_cannot_be_judged_passes_with_a_neutral_score(scheduling, caplog):
    text = busy(*SPLIT).report()
    plugged_in = (
        busy(*WHOLE)
        .report()
        .replace('"strategy":"topology"', '"strategy":"own"')
        .replace(
            '"topologyManager"', '"strategies":{"own":{"binder":"installed"}},"topologyManager"'
        )
    )
    nodes = {
        "silent": None,
        "stale": busy(*SPLIT),
        "third-party": plugged_in,
        "newer": text.replace('"version":1', '"version":2'),
        "cut": text[:99],
        "huge": text + " " * 200_000,
    }
    unreported = pod_manifest("old", 1, node="stale", started=LONG_AGO)
    async with scheduling(unreported, split=text, **nodes) as extender:
        assert await extender.passed(FOUR) == list(nodes)
        assert set((await extender.scores(FOUR, [*nodes, "unheard-of"])).values()) == {5}
    assert caplog.text.count("WARNING") == 3


@pytest.mark.parametrize("key", ["nodeSelector", "matchExpressions", "matchFields"])
@in_loop
async def test_a_pinned_pod_passes(scheduling, key):
    def pinned(*names):
        label = "metadata.name" if key == "matchFields" else "kubernetes.io/hostname"
        terms = [{key: [{"key": label, "operator": "In", "values": names}]}]
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        spec = {"affinity": {"nodeAffinity": required}}
        if key == "nodeSelector":
            spec = {key: {label if len(names) == 1 else "zone": names[0]}}
        return pod_manifest("p", 4, require="same-numa", **spec)

    async with scheduling(a=busy(*SPLIT)) as extender:
        assert await extender.scores(pinned("a")) == {"a": 5}
        assert [await extender.passed(p) for p in (pinned("a"), pinned("a", "b"))] == [["a"], []]


@in_loop
async def test_a_pod_is_counted_from_its_binding_to_its_end_and_only_once(scheduling):
    now = datetime.now(UTC).isoformat()
    async with scheduling(a=Plugin()) as extender:
        api, eight = extender.cluster, pod_manifest("eight", 8)
        api.put(pod_manifest("p", 2, node="a"))
        await until_passed(extender, eight, [])
        assert await extender.passed(FOUR) == ["a"]
        # The kubelet gave it other GPUs than we foresaw.
        api.put(node_manifest("a", Plugin(held={"p": {GPU: ["GPU0", "GPU7"]}})))
        api.put(pod_manifest("p", 2, node="a", started=now))
        await until_passed(extender, FOUR, [])
        assert await extender.passed(pod_manifest("six", 6)) == ["a"]
        api.delete(PODS, "p")
        await until_passed(extender, eight, ["a"])
        api.delete(NODES, "a")
        while await extender.scores(eight, ["a"]) != {"a": 5}:
            pass


@pytest.mark.parametrize("lagging", [False, True])
@in_loop
async def test_the_next_pod_waits_to_learn_where_the_last_was_bound(scheduling, lagging):
    first = pod_manifest("first", 4, 4)
    async with scheduling(*[first][lagging:], a=busy(*WHOLE), b=busy(*WHOLE)) as extender:
        api = extender.cluster
        api.hold_watches(lagging)
        api.put(first)
        assert await extender.passed(first) == ["a", "b"]
        second = asyncio.create_task(extender.passed(FOUR))
        for _ in range(3):
            await extender.http.get("/healthz")
        assert not second.done()
        api.put(pod_manifest("first", 4, 4, node="b"))
        api.hold_watches(False)
        assert await second == ["a"]


@in_loop
async def test_a_guess_lowers_a_score_and_refuses_nothing(scheduling):
    first = pod_manifest("first", 4, 4)
    async with scheduling(first, limits=NO_WAIT, idle=Plugin(), whole=busy(*WHOLE)) as extender:
        await extender.passed(first)
        await extender.scores(first)
        assert await extender.passed(FOUR) == ["idle", "whole"]
        assert await extender.scores(FOUR) == {"idle": 10, "whole": 0}
        await extender.passed(first)
        assert (await extender.scores(first))["whole"] == 10  # it is not in its own way


async def schedule_gang(extender, members, room, rng):
    """As kube-scheduler does while it binds nobody. `room` has each node's count of GPUs."""
    room, chosen = dict(room), []
    for member in members:
        extender.cluster.put(member)
        size = int(member["spec"]["containers"][0]["resources"]["limits"][GPU])
        fitting = [node for node in room if room[node] >= size]
        passed = (await extender.call("filter", member, fitting))["NodeNames"]
        scores = await extender.scores(member, passed)
        chosen.append(max(passed, key=lambda node: (scores[node], rng.random())))
        room[chosen[-1]] -= size
    return sorted(chosen)


@in_loop
async def test_a_gang_that_fills_the_cluster_is_placed_even_after_a_failed_attempt(scheduling):
    nodes, rng = {f"n{n:02}": Plugin() for n in range(12)}, random.Random(1)
    async with scheduling(limits=NO_WAIT, **nodes) as extender:
        for attempt in range(3):
            members = [pod_manifest(f"{attempt}-{n}", 8, 8) for n in range(12)]
            room = dict.fromkeys(nodes, 8)
            assert await schedule_gang(extender, members, room, rng) == list(nodes)


@in_loop
async def test_ties_are_broken_for_a_gang_alone_so_that_the_guesses_hold(scheduling):
    nodes = {f"n{n}": Plugin() for n in range(8)}
    members = [pod_manifest(f"p{n}", 4, 4, rails="0-3") for n in range(8)]
    async with scheduling(limits=NO_WAIT, **nodes) as extender:
        await extender.passed(members[0])
        assert set((await extender.scores(members[0])).values()) == {10}
        members[0]["metadata"]["labels"] = {"scheduling.x-k8s.io/pod-group": "job"}
        room = dict.fromkeys(nodes, 8)
        assert await schedule_gang(extender, members, room, random.Random(1)) == list(nodes)


@in_loop
async def test_a_nominated_pod_keeps_its_devices_from_all_but_higher_priorities(scheduling):
    first = pod_manifest("first", 4, 4, nominated="a", priority=1)
    async with scheduling(first, limits=NO_WAIT, a=busy(*WHOLE)) as extender:
        for priority, passed in (0, []), (1, []), (2, ["a"]):
            assert await extender.passed(pod_manifest("p", 4, priority=priority)) == passed
        assert await extender.passed(first) == ["a"]


@in_loop
async def test_a_lesser_pod_may_not_take_what_a_preemptor_requires(scheduling):
    urgent = pod_manifest("urgent", 4, rails="0-3", require="rails", nominated="a", priority=9)
    async with scheduling(urgent, limits=NO_WAIT, a=Plugin()) as extender:
        assert "a nominated pod needs" in (await extender.refused(pod_manifest("p", 1)))["a"]
        assert await extender.passed(pod_manifest("p", 1, rails="7")) == ["a"]


@in_loop
async def test_a_member_passes_if_some_order_of_admission_suits_it_and_the_nominated(scheduling):
    must = {"rails": "0-3", "require": "rails"}
    waiting = (
        pod_manifest("small", 1, nominated="a"),
        pod_manifest("twin", 4, nominated="b", **must),
    )
    async with scheduling(*waiting, limits=NO_WAIT, a=Plugin(), b=Plugin()) as extender:
        assert await extender.passed(pod_manifest("p", 4, **must)) == ["a"]


def tenants(**held):
    """A node whose pods hold these GPUs, as its report and as the API server have them."""
    ids = {name: {GPU: [f"GPU{n}" for n in gpus]} for name, gpus in held.items()}
    pods = [pod_manifest(name, len(held[name]), node=name[0], started=LONG_AGO) for name in held]
    return Plugin(held=ids), pods


@in_loop
async def test_preemption_is_kept_to_the_nodes_on_which_the_pod_would_then_pass(scheduling):
    (a, on_a), (b, on_b) = tenants(a1=SPLIT, a2=(2, 3, 6, 7)), tenants(b1=WHOLE, b2=(4, 5, 6, 7))
    async with scheduling(*on_a, *on_b, a=a, b=b, c=None) as extender:
        assert await extender.preempts(FOUR, a=["a1"], b=["b1", "cpu"], c=["c1"]) == ["b", "c"]
        assert await extender.preempts(FOUR, a=["a1", "a2"], b=["cpu"]) == ["a"]
        assert await extender.preempts(pod_manifest("no-devices"), a=["a1"]) == ["a"]
        assert await extender.passed(FOUR) == ["c"]  # nobody has gone yet
        whole = {"a": {"Pods": on_a[:1]}, "b": {"Pods": on_b[:1], "NumPDBViolations": 2}}
        answer = await extender.http.post(
            "/preempt", json={"Pod": FOUR, "NodeNameToVictims": whole}
        )
        kept = {"b": {"Pods": [{"UID": "b1"}], "NumPDBViolations": 2}}
        assert answer.json() == {"NodeNameToMetaVictims": kept}


@in_loop
async def test_an_eviction_frees_just_the_healthy_devices_that_the_victim_holds(scheduling):
    (a, on_a), (b, on_b) = tenants(a1=WHOLE), tenants(b1=WHOLE)
    newcomer = pod_manifest("new", 4, node="a")  # it gets GPU4 to 7, and is not reported yet
    async with scheduling(*on_a, newcomer, *on_b, a=a, b=replace(b, sick=("GPU0",))) as extender:
        for rails, kept in ("0-3", ["a"]), ("4-7", ["b"]):
            pod = pod_manifest("p", 4, rails=rails, require="rails")
            assert await extender.preempts(pod, a=["a1"], b=["b1"]) == kept


@in_loop
async def test_a_node_that_is_neutral_for_not_naming_the_victim_may_be_preempted_on(scheduling):
    async with scheduling(*tenants(a1=WHOLE)[1], a=busy(*WHOLE)) as extender:
        assert await extender.preempts(pod_manifest("p", 8), a=["a1"]) == ["a"]


@in_loop
async def test_a_node_without_the_rails_ranks_below_one_with_most_of_them_free(scheduling):
    older = re.sub(r',"rails":\[\[.*?\]\]', "", Plugin().report())
    async with scheduling(older=older, most=busy(0)) as extender:
        assert await extender.scores(pod_manifest("p", 4, 4, rails="0-3")) == {
            "most": 10,
            "older": 4,
        }
        refused = await extender.refused(pod_manifest("p", 4, rails="0-3", require="rails"))
        assert "the node has no rails" in refused["older"]


@in_loop
async def test_a_node_that_there_was_no_time_for_passes_but_loses_no_pod(scheduling):
    a, pods = tenants(a1=WHOLE)
    async with scheduling(*pods, limits=replace(PATIENT, judging_seconds=-1), a=a) as extender:
        odd = pod_manifest("odd", 3, 7)  # no other test has left a verdict on it
        assert await extender.preempts(odd, a=["a1"]) == []
        assert (await extender.passed(odd), await extender.scores(odd)) == (["a"], {"a": 5})


PREEMPTOR = pod_manifest("urgent", 4, require="same-numa", nominated="a")


@in_loop
async def test_a_preemptor_is_not_refused_because_our_watch_has_yet_to_see_its_victim_go(
    scheduling,
):
    a, pods = tenants(a1=WHOLE, a2=(4, 5, 6, 7))
    async with scheduling(*pods, PREEMPTOR, a=a) as extender:
        asking = asyncio.create_task(extender.passed(PREEMPTOR))
        for _ in range(3):
            await extender.http.get("/healthz")
        extender.cluster.delete(PODS, "a1")
        assert await asking == ["a"]


@pytest.mark.parametrize("terminating", [False, True])
@in_loop
async def test_a_preemptor_keeps_its_node_while_a_victim_ends(scheduling, terminating):
    a, pods = tenants(a1=(0, 1), a2=(4, 5))
    pods[0]["metadata"]["deletionTimestamp"] = LONG_AGO if terminating else None
    async with scheduling(*pods, PREEMPTOR, limits=NO_WAIT, a=a) as extender:
        answer = await extender.call("filter", PREEMPTOR)
        refused = "a" in answer["FailedNodes"], "a" in answer["FailedAndUnresolvableNodes"]
        assert refused == (terminating, not terminating)


@in_loop
async def test_nodes_with_the_pods_rails_free_come_first_and_can_be_required(scheduling):
    nodes = {"other-half": busy(*WHOLE), "one-short": busy(0), "free": busy(7), "idle": Plugin()}
    async with scheduling(**nodes) as extender:
        scores = await extender.scores(pod_manifest("p", 4, 4, rails="0-3"))
        assert scores == {"free": 10, "idle": 9, "one-short": 4, "other-half": 3}
        must = pod_manifest("p", 4, 4, rails="0-3", require="rails")
        assert await extender.passed(must) == ["free", "idle"]
        assert await extender.passed(pod_manifest("p", 4, rails="3-0")) == list(nodes)
        refused = await extender.refused(pod_manifest("p", 4, rails="3-0", require="rails"))
        assert "'3-0' is not a number or range" in refused["idle"]


@in_loop
async def test_a_pod_of_very_many_containers_is_not_judged(scheduling):
    many = [{"name": f"c{n}", "resources": {"limits": {GPU: "1"}}} for n in range(2000)]
    async with scheduling(a=busy(*SPLIT)) as extender:
        assert await extender.scores(pod_manifest("p", 4, initContainers=many)) == {"a": 5}


@in_loop
async def test_an_idle_node_of_an_older_kind_beats_a_fragmented_one(scheduling):
    async with scheduling(split=busy(*SPLIT), older=Plugin("dgx-a100"), idle=Plugin()) as extender:
        assert await extender.scores(pod_manifest("p", 4, 4)) == {
            "idle": 10,
            "older": 9,
            "split": 4,
        }


@in_loop
async def test_requirements_pass_where_another_plugin_chooses_the_gpus(scheduling):
    async with scheduling(a=Plugin(config="gpus: {enabled: false}")) as extender:
        assert await extender.passed(pod_manifest("p", 2, 2, require="gpudirect")) == ["a"]


@in_loop
async def test_whole_node_objects_come_back_as_they_were_sent(scheduling):
    async with scheduling(split=busy(*SPLIT), whole=busy(*WHOLE)) as extender:
        items = list(extender.cluster.objects[NODES].values())
        answer = await extender.http.post("/filter", json={"pod": FOUR, "nodes": {"items": items}})
        assert answer.json()["Nodes"] == {"items": items[1:]}


@in_loop
async def test_a_bad_call_gets_a_clear_refusal_and_the_next_works(scheduling):
    limits = replace(PATIENT, max_body_bytes=1 << 20)
    bodies = {
        "": (400, "not an extender call"),
        "[" * 100_000: (400, "not an extender call"),
        '{"Pod": {"metadata": {}}}': (400, "it needs Pod, and NodeNames or Nodes"),
        '{"Pod": {"metadata": 3}, "NodeNames": []}': (400, "metadata"),
        json.dumps({"Pod": FOUR, "NodeNames": ["a"] * 20_001}): (400, "limit of 20000 nodes"),
        " " * (2 << 20): (413, "over the limit"),
    }
    async with scheduling(limits=limits, a=Plugin()) as extender:
        for body, (status, cause) in bodies.items():
            answer = await extender.http.post("/filter", content=body)
            assert (answer.status_code, cause in answer.text) == (status, True)
            assert await extender.passed(FOUR) == ["a"]
        assert (await extender.http.get("/filter")).status_code == 405


@pytest.mark.parametrize("change", [{"metadata": {"uid": "new"}}, {"status": {"phase": "Failed"}}])
@in_loop
async def test_an_unseen_pod_that_was_replaced_or_has_ended_is_not_counted(scheduling, change):
    first = pod_manifest("first", 4, 4)
    async with scheduling(a=busy(*WHOLE)) as extender:
        extender.cluster.hold_watches(True)
        extender.cluster.put({key: first[key] | change.get(key, {}) for key in first})
        assert await extender.passed(first) == await extender.passed(FOUR) == ["a"]


@in_loop
async def test_every_node_passes_while_the_watches_are_down(scheduling):
    async with scheduling(a=busy(*SPLIT)) as extender:
        assert await extender.passed(FOUR) == []
        extender.cluster.go_down()
        await until_passed(extender, FOUR, ["a"])
        assert (await extender.http.get("/readyz")).status_code == 503
