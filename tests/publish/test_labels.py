from devplugin.kube.api import MANAGER
from devplugin.kube.objects import NODES
from tests.support.plugin import eventually, in_loop
from tests.support.publishing import cluster, metadata, publishing, rounds


def label(n, labels, manager="kubectl"):
    n.api.patch(NODES, {"metadata": {"labels": labels}}, manager)


@in_loop
async def test_stale_labels_go_deleted_ones_return_and_other_owners_keep_theirs():
    theirs = {"devplugin/config": "big", "devplugin/link-layer": "custom", "zone": "a"}
    ours = {
        "devplugin/interconnect": "nvlink",
        "devplugin/nics": "10",
        "devplugin/gpudirect": "true",
    }
    async with cluster(labels=theirs) as n:
        label(n, {"devplugin/obsolete": "1", "nvidia.com/gpu.clique": "old.1"}, MANAGER)
        async with publishing(n, labels=True):
            await eventually(lambda: metadata(n, "labels") == theirs | ours)
            await n.admit(gpus=8, nics=8)
            label(n, {"devplugin/nics": None})
            await eventually(lambda: metadata(n, "labels") == theirs | ours)
        async with publishing(n, labels=True):
            await rounds()
        assert len(n.api.writes) == 2


@in_loop
async def test_a_label_that_another_takes_unseen_is_not_overwritten():
    async with cluster() as n, publishing(n, labels=True):
        await eventually(lambda: metadata(n, "labels"))
        await rounds(2)
        n.api.hold_watches()
        label(n, {"devplugin/nics": "by-hand"})
        n.configure({"nics": {"include": "rails"}})
        await eventually(lambda: len(n.api.writes) > 1)
        assert metadata(n, "labels")["devplugin/nics"] == "by-hand"


@in_loop
async def test_a_tug_of_war_is_warned_of_once(caplog):
    async with cluster() as n, publishing(n, labels=True):
        for _ in range(6):
            await eventually(lambda: "devplugin/nics" in metadata(n, "labels"))
            label(n, {"devplugin/nics": None})
        assert caplog.text.count("keeps undoing it") == 1
