"""The rules by which an allocation begins and ends."""

from dataclasses import replace

import pytest

from devplugin.config import Config
from devplugin.model import Role, Snapshot
from devplugin.model.claims import ClaimedSlot, ClaimName, Slot
from devplugin.node.allocations import Allocation, Allocations, Evidence
from devplugin.node.holders import possibly_held
from devplugin.resources import build_resources
from devplugin.topology.builtin import MACHINES
from tests.support.machines import by_name
from tests.support.plugin import GPU, container, pod

GPUS = build_resources(Snapshot(machine=by_name(MACHINES["gb200"]())), Config()).placeable[GPU]
ALL, NONE, FIRST = frozenset(GPUS.entries), frozenset(), frozenset({"GPU0"})
SECOND, RENAMED = frozenset({"GPU1"}), "example.com/gpu"
JOB, OTHER = pod("job", awaiting_admission=False), pod("other", awaiting_admission=False)
GRANT = Allocation(GPU, FIRST, JOB.name, JOB.uid, frozenset({"mlx5_0"}))
HELD = Allocations().after_grant(GRANT)
SHOWN, HIDDEN, OMITTED = {JOB.name: {"main": {GPU: FIRST}}}, {JOB.name: {}}, {OTHER.name: {}}


def specs(*pods):
    return {each.name: each for each in pods}


def hear(allocations, listing, *pods, times=(0,), **fields):
    for time in times:
        facts = {"earlier": allocations.records, "kubelet_settled": True, **fields}
        evidence = Evidence(listing=listing, specs=specs(*pods), time=time, **facts)
        allocations = allocations.after_evidence(evidence, absence_seconds=3)
    return allocations


def holders(allocations):
    return {(each.pod, each.uid, each.companions) for each in allocations.records}


def test_a_pod_that_lists_keep_omitting_ends_but_one_list_only_guides_the_plan():
    once = hear(HELD, OMITTED, times=(0, 2))
    assert (once.free(GPUS), once.likely_free(GPUS)) == (ALL - FIRST, ALL)
    assert not hear(once, OMITTED, times=[3]).records
    assert not hear(hear(once, None, times=[2.5]), OMITTED, times=[3]).records
    assert hear(hear(once, HIDDEN, times=[2.5]), OMITTED, times=[3]).records


@pytest.mark.parametrize(
    ("listing", "pods", "fields"),
    [
        (None, (), {}),
        (OMITTED, (), {"kubelet_settled": False}),
        ({}, (JOB,), {}),  # the kubelet has not heard from the API server since it started
        (OMITTED, (), {"earlier": NONE}),  # the lists were asked for before the grant
        (HIDDEN, (), {}),  # an init container's
    ],
)
def test_other_silence_is_no_evidence(listing, pods, fields):
    assert hear(HELD, listing, *pods, times=(0, 100), **fields).records == {GRANT}


def test_a_restart_of_the_kubelet_restarts_the_clock():
    restarted = hear(hear(HELD, OMITTED), {}, times=[1], kubelet_settled=False)
    assert hear(restarted, OMITTED, times=[100]).records


@pytest.mark.parametrize("listing", [None, HIDDEN, SHOWN])
def test_a_finished_pod_holds_nothing_though_an_old_kubelet_lists_it(listing):
    assert not hear(HELD, listing, replace(JOB, finished=True)).records


def test_a_finished_namesake_in_a_lagging_watch_ends_nothing():
    assert hear(HELD, HIDDEN, replace(JOB, uid="earlier", finished=True)).records == {GRANT}


def test_a_deleted_pod_ends_unless_it_was_only_the_mirror_of_one_that_is_listed():
    assert not hear(HELD, None, gone={JOB.uid}).records
    mirrored = hear(HELD, SHOWN, replace(JOB, uid="again"), gone={JOB.uid})
    assert holders(mirrored) == {(JOB.name, "again", GRANT.companions)}


def test_a_namesake_without_the_ids_does_not_keep_them_held():
    assert not hear(hear(HELD, SHOWN), HIDDEN, times=(1, 5)).records


@pytest.mark.parametrize("taken_for", [None, OTHER.name])
def test_the_list_names_a_holder_that_was_unknown_and_it_keeps_its_nics(taken_for):
    guessed = Allocations().after_grant(Allocation(GPU, FIRST, taken_for, None, GRANT.companions))
    named = hear(guessed, SHOWN, JOB, times=(0,) if taken_for is None else (0, 5))
    assert holders(named) == holders(HELD)


def test_a_stale_list_does_not_take_a_later_grant_for_the_earlier_pod():
    regranted = HELD.after_grant(Allocation(GPU, FIRST, OTHER.name))
    assert holders(hear(regranted, SHOWN, earlier=HELD.records)) == {(OTHER.name, None, NONE)}


def test_an_unnamed_record_lasts_while_an_init_container_may_be_its_holder():
    with_init = pod("job", container("first", Role.INIT, gpus=1), container())
    unnamed = Allocations().after_available(GPU, ALL - FIRST, FIRST, HIDDEN, {})
    assert hear(unnamed, HIDDEN, with_init, times=(0, 5)).free(GPUS) == ALL - FIRST
    assert not hear(unnamed, HIDDEN, JOB, times=(0, 5)).records
    assert not hear(unnamed, HIDDEN, replace(with_init, finished=True), times=(0, 5)).records
    of_nics = pod("job", container("first", Role.INIT, nics=1), container(gpus=1))
    assert not hear(unnamed, HIDDEN, of_nics, times=(0, 5)).records
    explained = unnamed.after_grant(Allocation(GPU, frozenset({"GPU1"}), JOB.name))
    assert hear(explained, HIDDEN, with_init, times=(0, 5)).free(GPUS) == ALL - {"GPU1"}


@pytest.mark.parametrize(
    ("listing", "known", "stays"),
    [
        (SHOWN, JOB, True),
        (HIDDEN, JOB, True),
        (None, JOB, True),
        (SHOWN, replace(JOB, awaiting_admission=True), True),  # its status lags
        (HIDDEN, replace(JOB, awaiting_admission=True), False),  # rejected half way
        (OMITTED, JOB, False),  # our watch lags
        (SHOWN, replace(JOB, finished=True), False),
        (SHOWN, replace(JOB, uid="namesake"), False),
        (SHOWN, OTHER, False),
    ],
)
def test_an_available_id_is_free_unless_its_holder_is_known_to_run(listing, known, stays):
    assert bool(HELD.after_available(GPU, ALL, NONE, listing, specs(known)).records) == stays


def test_an_available_id_that_is_still_listed_stays_free_until_it_is_held_again():
    freed = hear(HELD.after_available(GPU, ALL, NONE, SHOWN, {}), SHOWN)
    assert freed.free(GPUS) == ALL
    for held_again in (
        freed.after_grant(Allocation(GPU, FIRST)),
        freed.after_available(GPU, ALL - FIRST, FIRST, SHOWN, {}),
        hear(freed, OMITTED),
    ):
        assert holders(hear(held_again, SHOWN)) == {(JOB.name, None, NONE)}
    regranted = freed.after_grant(Allocation(GPU, FIRST, OTHER.name))
    assert {each.pod for each in hear(regranted, SHOWN).records} == {OTHER.name}


def test_only_news_of_that_very_id_ends_its_being_listed_yet_free():
    freed = HELD.after_available(GPU, ALL, NONE, SHOWN, {})
    for other_news in (
        freed.after_grant(Allocation(GPU, SECOND)),
        freed.after_grant(Allocation(RENAMED, FIRST)),
        freed.after_available(GPU, ALL - SECOND, SECOND, SHOWN, {}),
        freed.after_available(RENAMED, ALL - FIRST, FIRST, SHOWN, {}),
        hear(freed, None),
    ):
        assert "GPU0" in hear(other_news, SHOWN).free(GPUS)


def test_one_id_under_two_resources_is_two_allocations():
    assert HELD.held_ids(RENAMED) == NONE
    assert GRANT in HELD.after_grant(Allocation(RENAMED, FIRST)).records
    assert HELD.after_available(RENAMED, ALL, NONE, SHOWN, {}) == HELD


def test_a_failed_list_ends_no_record_however_long_it_was_omitted_before():
    assert hear(hear(HELD, OMITTED), None, times=[100]).records == {GRANT}


@pytest.mark.parametrize(
    "bystander", [replace(OTHER, containers=(container(),)), replace(OTHER, finished=True)]
)
def test_an_empty_list_is_believed_if_no_pod_with_devices_runs(bystander):
    assert not hear(HELD, {}, bystander, times=(0, 5)).records


def test_a_list_adds_a_holder_once_and_takes_nothing_from_a_named_one():
    assert len(hear(HELD, SHOWN).records) == 1
    both = hear(HELD, {OTHER.name: SHOWN[JOB.name], **HIDDEN})
    assert {each.pod for each in both.records} == {JOB.name, OTHER.name}


@pytest.mark.parametrize(
    "earlier",
    [
        Allocation(RENAMED, FIRST, OTHER.name, None, GRANT.companions),
        Allocation(GPU, SECOND, OTHER.name, None, GRANT.companions),
        Allocation(GPU, FIRST, OTHER.name, None, GRANT.companions, listed=True),
    ],
)
def test_a_listed_holder_does_not_inherit_the_nics_of_another_grant(earlier):
    found = hear(Allocations().after_grant(earlier), SHOWN).records
    assert [each.companions for each in found if each.pod == JOB.name] == [NONE]


@pytest.mark.parametrize(
    ("recorded", "known", "uid"),
    [
        (None, [JOB], JOB.uid),
        (None, [], None),
        (None, [replace(JOB, finished=True)], None),
        ("ours", [replace(JOB, uid="namesake")], "ours"),
    ],
)
def test_a_listed_record_gets_a_uid_only_from_a_live_pod_and_keeps_it(recorded, known, uid):
    held = Allocations().after_grant(Allocation(GPU, FIRST, JOB.name, recorded))
    assert [each.uid for each in hear(held, SHOWN, *known).records] == [uid]


def test_a_pod_that_was_listed_before_its_spec_came_ends_once_it_is_known_to_have_finished():
    early, finished = hear(Allocations(), SHOWN, api_away=True), replace(JOB, finished=True)
    assert hear(early, SHOWN, finished, api_away=True).records
    assert not hear(early, SHOWN, finished).records
    unlisted = Allocations().after_grant(Allocation(GPU, FIRST, JOB.name))
    assert hear(unlisted, HIDDEN, finished).records  # a lagging watch's namesake, perhaps


def test_while_the_api_server_is_away_a_finished_spec_does_not_hide_a_listed_namesake():
    old = replace(JOB, uid="old", finished=True)
    heard = hear(Allocations(), SHOWN, old, times=(0, 100), api_away=True)
    assert holders(heard) == {(JOB.name, None, NONE)}


def test_while_the_api_server_is_away_only_a_list_with_some_device_proves_absence():
    assert hear(HELD, OMITTED, times=(0, 100), api_away=True).records == {GRANT}
    with_device = {OTHER.name: {"main": {GPU: SECOND}}}
    assert GRANT not in hear(HELD, with_device, times=(0, 100), api_away=True).records


@pytest.mark.parametrize("ours", [True, False])
def test_a_record_that_the_list_names_is_still_ours_or_not(ours):
    unnamed = Allocations().after_grant(Allocation(GPU, FIRST, ours=ours))
    assert [each.ours for each in hear(unnamed, SHOWN).records] == [ours]


@pytest.mark.parametrize("app_taken_for", [None, JOB.name, OTHER.name])
def test_the_list_reveals_whose_init_container_it_was_by_the_part_that_is_reused(app_taken_for):
    init = Allocations().after_grant(Allocation(GPU, FIRST | SECOND, None, None, GRANT.companions))
    both = init.after_grant(Allocation(GPU, FIRST, app_taken_for))
    [record] = hear(both, SHOWN, times=(0, 100)).records
    assert (record.pod, record.ids) == (JOB.name, FIRST | SECOND)
    assert record.companions == GRANT.companions


@pytest.mark.parametrize(("uid", "ids"), [(JOB.uid, FIRST | SECOND), (None, FIRST)])
def test_any_other_grant_takes_over_its_own_ids_and_nothing_else(uid, ids):
    earlier = Allocations().after_grant(Allocation(GPU, ids, JOB.name, uid, GRANT.companions))
    later = Allocation(GPU, FIRST, OTHER.name)
    assert later in earlier.after_grant(later).records


HGX = MACHINES["hgx-h100"]()
A_GPU, A_NIC = HGX.gpus[1], HGX.nics[1]


@pytest.mark.parametrize(
    ("resource", "id_", "devices"),
    [
        ("rdma/hca", A_NIC.id, [A_NIC]),
        ("other/nic", f"{A_NIC.id}::7", [A_NIC]),
        ("other/nic", A_NIC.name, [A_NIC]),
        ("devplugin/gpu-memory", f"{A_GPU.id}::12x1024", [A_GPU]),
        ("nvidia.com/gpu", f"{A_GPU.id}-4", [A_GPU]),
        ("example.com/thing", f"{A_GPU.id}-4", [A_GPU]),
        ("nvidia.com/gpu", "nvidia1", HGX.gpus),
        ("nvidia.com/gpu", "1", HGX.gpus),
        ("volcano.sh/vgpu-number", "slice-4", HGX.gpus),
        ("rdma/pool", "17", HGX.nics),
        ("amd.com/gpu", "0000:ff:00.0", []),
        ("claim:devplugin", A_NIC.id, [A_NIC]),
        ("claim:gpu.nvidia.com", "gpu-2-mig-19-0-1", [HGX.gpus[2]]),
        ("claim:gpu.nvidia.com", "gpu-99", HGX.gpus),
        ("claim:example.com", HGX.gpus[5].id.lower(), [HGX.gpus[5]]),
        ("claim:example.com", "some-gpu", HGX.gpus),
        ("claim:dra.net", "pci-" + A_NIC.id.replace(":", "-").replace(".", "-"), [A_NIC]),
        ("claim:compute-domain.nvidia.com", "channel-0", []),
    ],
)
def test_a_device_may_be_held_under_any_resource_or_id(resource, id_, devices):
    allocations = Allocations().after_grant(Allocation(resource, frozenset({id_})))
    assert possibly_held(allocations, HGX).keys() == {device.id for device in devices}


def test_a_pools_share_holds_only_the_nics_that_came_with_it():
    share = Allocation("rdma/pool", frozenset({"3"}), ours=True)
    assert not possibly_held(Allocations().after_grant(share), HGX)
    share = Allocation("rdma/pool", frozenset({"3"}), companions=frozenset({A_NIC.id}))
    assert possibly_held(Allocations().after_grant(share), HGX).keys() == {A_NIC.id}


def test_a_claims_device_stays_held_though_the_device_plugins_kubelet_offers_it():
    slot = ClaimedSlot(ClaimName("default", "c", "uid"), "gpus", Slot("pool", "slot-0"))
    record = Allocation(GPU, frozenset({"GPU0"}), claimed=slot)
    held = Allocations().after_claims([slot.claim], [record])
    assert held.after_available(GPU, record.ids, frozenset(), {}, {}).records == {record}
