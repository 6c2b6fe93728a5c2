import cProfile
from dataclasses import replace

import pytest

from devplugin.extender.verdict import CannotTell, Fit, FreeDevices, Judge, PodRequest, scores
from devplugin.model import ContainerSpec, NoFit, Role
from devplugin.publish import report
from tests.support.cluster import Plugin, busy
from tests.support.plugin import GPU, NIC, pod

MEMORY = "devplugin/gpu-memory"


def verdict(*containers, machine="hgx-h100", required=()):
    """Each container is its role and its limits."""
    free = FreeDevices.of(report.read(Plugin(machine, "version: 1").report()).shape)
    request = PodRequest(tuple((role, tuple(wants.items())) for role, wants in containers))
    return Judge().verdict(free, request._replace(required=frozenset(required)))


def test_a_node_is_not_judged_for_resources_that_its_plugin_does_not_advertise():
    assert isinstance(verdict((Role.APP, {"example.com/fpga": 1})), CannotTell)


@pytest.mark.parametrize(("machine", "most"), [("aws-p5", 25), ("gb200", 64)])
def test_the_larger_a_node_the_fewer_containers_are_judged_on_it(machine, most):
    small = Role.INIT, {GPU: 1}
    assert isinstance(verdict(*[small] * most, machine=machine), Fit)
    assert isinstance(verdict(*[small] * (most + 1), machine=machine), CannotTell)


def test_what_is_kept_of_a_huge_pod_is_bounded():
    containers = [ContainerSpec(name=str(n), wants={GPU: 1}) for n in range(500)]
    request = PodRequest.of(pod("p", *containers, strategy="x" * 9999))
    assert (len(request.containers), len(request.strategy)) == (65, 64)


def test_gpudirect_is_not_met_without_a_nic():
    assert isinstance(verdict((Role.APP, {GPU: 1}), required=["gpudirect"]), NoFit)


@pytest.mark.parametrize(
    ("wants", "word", "expected"),
    [
        ({GPU: 5}, "same-numa", NoFit),
        ({GPU: 1}, "gpudirect", NoFit),
        ({NIC: 6}, "same-numa", NoFit),
        ({NIC: 1}, "gpudirect", Fit),  # that resource may be its GPUs
    ],
)
def test_another_plugins_resource_excuses_only_what_cannot_be_told(wants, word, expected):
    found = verdict((Role.APP, {**wants, "nvidia.com/other": 1}), required=[word])
    assert isinstance(found, expected)


def test_requirements_are_about_the_containers_that_keep_running():
    containers = (Role.INIT, {GPU: 8}), (Role.APP, {GPU: 1})
    assert isinstance(verdict(*containers, required=["same-numa"]), Fit)


def test_scores_stay_on_the_scale_and_on_their_side_of_neutral():
    fit = verdict((Role.APP, {GPU: 1, NIC: 1}))
    ranks = [((loss,), (-n,)) for loss in (0, -1) for n in range(7)]
    found = scores({str(rank): replace(fit, rank=rank) for rank in ranks})
    assert list(found.values()) == [10, 9, 8, 7, 6, 6, 6, 4, 3, 2, 1, 0, 0, 0]


class Stage:
    """A third-party stage of every kind, which only the node may run."""

    def keep(self, *_):
        raise AssertionError

    key = bind = keep


STAGE = f"'{__name__}:Stage'"


def with_stage(pipeline, held, gpus, required=(), rails="", **settings):
    config = f"{{strategy: own, strategies: {{own: {{{pipeline}}}}}}}" if pipeline else "version: 1"
    text = busy(*held, config=config, **settings).report()
    assert "Stage" not in text
    reading = report.read(text)
    free = FreeDevices.of(reading.shape).less(reading.held.get("", {}))
    request = PodRequest(((Role.APP, ((GPU, gpus),)),), rails=rails, required=frozenset(required))
    return Judge().verdict(free, request)


@pytest.mark.parametrize("held", [(0, 1, 4, 5), (0, 1, 2, 3)])
def test_a_third_party_sorter_only_breaks_ties_and_so_leaves_the_verdict(held):
    sorted_, plain = (with_stage(p, held, 4) for p in (f"sorters: [{STAGE}, index]", ""))
    assert sorted_.rank == plain.rank


@pytest.mark.parametrize(
    "pipeline",
    [f"filters: [{STAGE}]", f"binder: {STAGE}", f"sorters: [{STAGE}], binder: first-fit"],
)
@pytest.mark.parametrize(
    ("good", "bad", "asked"),
    [
        ((), (0, 4), {"gpus": 7}),
        ((0,), (0, 4), {"gpus": 4, "policy": "single-numa-node"}),
        ((0,), (0, 4), {"gpus": 4, "required": ["same-numa"]}),
        ((4,), (0,), {"gpus": 4, "required": ["rails"], "rails": "0-3"}),
        ((0, 1, 4), (0, 1, 4, 5), {"gpus": 2, "required": ["nvlink"], "machine": "pcie-bridged"}),
    ],
)
def test_under_other_stages_only_what_no_strategy_could_do_is_refused(pipeline, good, bad, asked):
    assert isinstance(with_stage(pipeline, good, **asked), CannotTell)
    assert isinstance(with_stage(pipeline, bad, **asked), NoFit)


def test_the_work_for_gpu_memory_does_not_depend_on_its_unit():
    def calls(mib):
        config = f"gpus: {{memory: {{devices: '*', unitMiB: {mib}}}}}"
        shape = report.read(Plugin(config=config, policy="restricted").report()).shape
        wants = ((MEMORY, 8192 // mib),)
        request = PodRequest(((Role.INIT, wants), (Role.APP, wants), (Role.APP, wants)))
        for held in 0, 1:  # the first fills the caches
            free = FreeDevices.of(shape).less({MEMORY: {held: 20480 // mib}})
            with cProfile.Profile() as profile:
                assert isinstance(Judge().verdict(free, request), Fit)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(256) < 1.05 * calls(4096)
