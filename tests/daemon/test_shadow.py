import json

from tests.support.daemon import bench
from tests.support.plugin import GPU, NIC, entries, in_loop, plugin

THEIRS = {GPU: entries("GPU0", "GPU1", "GPU2"), NIC: entries("mlx5_0", "mlx5_7", "mlx5_8")}


@in_loop
async def test_it_judges_another_plugins_pods_and_touches_nothing():
    config = {"nics": {"via": "cdi-cri"}, "health": {"cordon": "GPU7"}}
    async with bench("hgx-h100", config) as n, plugin(n.root, THEIRS):
        await n.allocate({GPU: 1, NIC: 1}, name="lucky")
        await n.allocate({GPU: 2, NIC: 2}, name="unlucky")
        sockets = sorted((n.root / "device-plugins").iterdir())
        async with n.serving(shadow=True):
            while "Shadowing" not in (text := await n.command("status")):
                pass
            lucky, unlucky = json.loads(await n.command("status", "-o", "json"))["shadow"]
            assert "1 of 2 are placed worse" in text
            assert (lucky["pod"], lucky["shortfall"]) == ("default/lucky", [])
            assert unlucky["devices"] == {GPU: ["GPU1", "GPU2"], NIC: ["mlx5_7", "mlx5_8"]}
            assert "GPUDirect pairs: 0, against 2" in unlucky["shortfall"]
            chosen = [name for names in unlucky["would_choose"].values() for name in names]
            assert n.quality(chosen).gpudirect_pairs == 2
            assert {"GPU0", "GPU7", "mlx5_0"}.isdisjoint(chosen)
            await n.delete("unlucky")
            assert "0 of 1 are placed worse" in await n.command("status")
            assert sorted((n.root / "device-plugins").iterdir()) == sockets
        assert not n.api.posted_events
        assert not (n.root / "cdi").exists()
