import asyncio

from tests.support.daemon import bench
from tests.support.plugin import NIC, eventually, in_loop

ALL, RAILS, ONE = "version: 1", "nics: {include: rails}", "nics: {include: {name: mlx5_0}}"


def mount(n, **configs):
    (n.root / "mount").mkdir(exist_ok=True)
    for name, text in configs.items():
        (n.root / "mount" / f"{name}.yaml").write_text(text)


def publish(n, **configs):
    n.api.put_config_map("ns", "devplugin", {f"{k}.yaml": text for k, text in configs.items()})


def serving(n):
    return n.serving(config=n.root / "mount", config_map=("ns", "devplugin"))


async def nics_become(n, count):
    await n.kubelet.wait_for(NIC, lambda nics: len(nics) == count)


@in_loop
async def test_the_node_label_picks_a_config_and_edits_outrun_the_mount(caplog):
    async with bench("hgx-h100") as n:
        mount(n, default=ALL, h100=RAILS)
        publish(n, default=ALL, h100=RAILS)
        n.api.label_node({"devplugin/config": "h100"})
        async with serving(n):
            assert len(await n.kubelet.wait_for(NIC)) == 8
            publish(n, default=ALL, h100=ONE)
            await nics_become(n, 1)
            n.api.label_node({"devplugin/config": "h200"})
            await eventually(lambda: "'h200' (did you mean 'h100'?)" in caplog.text)
            assert len(n.kubelet.registry.devices[NIC]) == 1
            n.api.label_node({})
            await nics_become(n, 10)


@in_loop
async def test_without_the_api_server_a_stale_mount_undoes_nothing_but_a_newer_one_counts(caplog):
    async with bench("hgx-h100") as n:
        mount(n, default=ALL)
        publish(n, default=RAILS)
        n.api.label_node({})
        async with serving(n):
            await nics_become(n, 8)
            await n.api.stop()
            await eventually(lambda: "Cannot watch ConfigMap" in caplog.text)
            await asyncio.sleep(0.6)  # two polls, in which nothing may happen
            assert len(n.kubelet.registry.devices[NIC]) == 8
            mount(n, default=ONE)
            await nics_become(n, 1)


@in_loop
async def test_a_restart_without_the_api_server_keeps_the_labels_choice():
    async with bench("hgx-h100") as n:
        mount(n, default=ALL, h100=RAILS)
        n.api.label_node({"devplugin/config": "h100"})
        async with serving(n):
            await nics_become(n, 8)
        await n.api.stop()
        await n.kubelet.restart()
        async with serving(n):
            assert len(await n.kubelet.wait_for(NIC)) == 8


@in_loop
async def test_nvidias_label_picks_a_config_unless_ours_does_or_we_lack_it(caplog):
    theirs = "nvidia.com/device-plugin.config"
    async with bench("hgx-h100") as n:
        mount(n, default=ALL)
        publish(n, default=ALL, h100=RAILS, one=ONE)
        n.api.label_node({theirs: "H100.yaml"})
        async with serving(n):
            assert len(await n.kubelet.wait_for(NIC)) == 8
            n.api.label_node({theirs: "h100", "devplugin/config": "one"})
            await nics_become(n, 1)
            n.api.label_node({theirs: "a100"})
            await nics_become(n, 10)
            publish(n, default=ALL, a100=RAILS)
            await nics_become(n, 8)
        assert caplog.text.count("names 'a100', which is no config here") == 1
        assert "Keeping the last good config" not in caplog.text
