"""Kubelets 1.29 to 1.31 keep finished and rejected pods in their list, at times with devices."""

from devplugin.frontends.deviceplugin.attribution import Attribution
from devplugin.model import PodName
from tests.support.plugin import GPU, NIC, container, pod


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
