"""Kubelets 1.29 to 1.31 keep finished and rejected pods in their list, at times with devices."""

from dataclasses import replace

from devplugin.config import Config
from devplugin.frontends.deviceplugin.attribution import Attribution
from devplugin.model import PodName, Snapshot
from devplugin.node.holdings import Holdings
from devplugin.resources import build_resources
from devplugin.topology.builtin import MACHINES
from tests.support.machines import by_name
from tests.support.plugin import GPU, NIC, container, pod

GPUS = build_resources(Snapshot(machine=by_name(MACHINES["gb200"]())), Config()).placeable[GPU]
ALL, NONE = frozenset(GPUS.entries), frozenset()


def specs(*pods):
    return {each.name: each for each in pods}


def test_a_rejected_pod_that_still_looks_pending_is_not_taken_for_the_next():
    rejected, fresh = (pod(name, container(gpus=2, nics=2)) for name in ("rejected", "fresh"))
    attribution, listing = Attribution(), {rejected.name: {}}
    attribution.identify(listing, specs(rejected), GPU, 2, now=0)
    attribution.record(GPU, frozenset({"GPU0", "GPU1"}), now=0)
    listing |= {fresh.name: {}}
    assert attribution.specs_to_fetch(listing, specs(rejected), NIC, 2) == [fresh.name]
    assert attribution.identify(listing, specs(rejected, fresh), NIC, 2, now=0).pod_spec == fresh


def test_nor_for_a_static_pod_which_has_no_spec():
    rejected, static = pod("rejected", container(gpus=2, nics=2)), PodName("default", "static")
    attribution = Attribution()
    attribution.identify({rejected.name: {}}, specs(rejected), GPU, 2, now=0)
    admitted = attribution.identify({rejected.name: {}, static: {}}, specs(rejected), NIC, 2, now=0)
    assert (admitted.pod, admitted.pod_spec) == (static, None)


def test_a_finished_pod_holds_nothing():
    done, holdings = pod("done"), Holdings()
    listing = {done.name: {"main": {GPU: frozenset({"GPU0"})}}}
    holdings.update(listing, {}, specs(done))
    assert holdings.free(GPUS) == ALL - {"GPU0"}
    holdings.update(listing, {}, specs(replace(done, finished=True)))
    assert holdings.free(GPUS) == ALL


def test_a_listed_device_that_the_kubelet_calls_available_stays_free():
    listing, holdings = {pod("dead").name: {"main": {GPU: frozenset({"GPU0"})}}}, Holdings()
    holdings.update(listing, {}, {})
    holdings.correct(GPUS, ALL, NONE)
    holdings.update(listing, {}, {})
    assert holdings.free(GPUS) == ALL


def test_a_whole_numa_node_missing_is_a_hint_and_one_device_missing_is_held():
    holdings = Holdings()
    assert holdings.correct(GPUS, frozenset({"GPU2", "GPU3"}), NONE) == {1}
    assert holdings.free(GPUS) == ALL
    assert holdings.correct(GPUS, ALL - {"GPU0"}, NONE) is None
    assert holdings.free(GPUS) == ALL - {"GPU0"}


def test_a_successor_of_the_same_name_holds_what_it_is_given():
    listing, holdings = {pod("web").name: {"main": {GPU: frozenset({"GPU0"})}}}, Holdings()
    holdings.update(listing, {}, {})
    holdings.correct(GPUS, ALL, NONE)
    holdings.allocated(GPU, frozenset({"GPU0"}), None)
    holdings.update(listing, {}, {})
    assert [claim.id for claim in holdings.claims()] == ["GPU0"]
