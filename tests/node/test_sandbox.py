import asyncio
import json
import logging
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from devplugin.model import InputError, Snapshot
from devplugin.node.config_source import LoadedConfig
from devplugin.node.sandbox import Sandbox
from devplugin.placement.request import first_request, free_ids
from devplugin.resources import build_resources
from devplugin.system.child import Child
from devplugin.topology.builtin import MACHINES
from tests.support.daemon import node
from tests.support.machines import by_name
from tests.support.plugin import GPU, eventually, in_loop
from tests.support.stages import install_unruly


@pytest.fixture
def example_package(tmp_path, monkeypatch):
    source = shutil.copytree(Path(__file__).parents[2] / "docs/example-stages", tmp_path / "source")
    offline = "--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"
    pip = sys.executable, "-m", "pip", "install", "--quiet", *offline
    subprocess.run([*pip, "--target", tmp_path / "site", source], check=True)
    monkeypatch.syspath_prepend(tmp_path / "site")


@in_loop
async def test_stages_from_an_installed_package_are_named_in_the_config_and_used(
    example_package, caplog
):
    mine = {
        "filters": [{"name": "min-memory", "options": {"gib": 40}}],
        "sorters": [{"name": "numa-first", "options": {"node": 1}}],
        "binder": "one-numa-node",
    }
    async with node(config={"strategy": "mine", "strategies": {"mine": mine}}) as n:
        assert await n.admit(gpus=2, nics=1) == {"GPU4", "GPU5", "mlx5_5"}
        assert len(await n.admit(gpus=5)) == 5
        await eventually(lambda: "no_fit: mine: no NUMA node has enough" in caplog.text)


@in_loop
async def test_a_stage_named_by_its_class_sees_the_pods_namespace_labels_and_priority():
    mine = {"filters": ["tests.support.stages:Tenants"]}
    async with node(config={"strategy": "mine", "strategies": {"mine": mine}}) as n:
        assert await n.admit(gpus=1, labels={"team": "red"}, priority=1000) == {"GPU4"}
        assert await n.admit(gpus=1, labels={"team": "red"}) == {"GPU0"}
        assert await n.admit(gpus=1, labels={"team": "blue"}, priority=1000) == {"GPU1"}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("nowhere:Tenants", "No module named 'nowhere'"),
        ("tests.support.stages:tenants", "has no attribute 'tenants'"),
        ("tests.support.stages:Unruly", "is no filter"),
        ("os:mkdir", "is no filter"),
        ("a b:c", "invalid format"),
    ],
)
def test_a_name_that_is_no_class_of_that_kind_is_refused_and_not_called(name, cause, tmp_path):
    stage = {"name": name, "options": {"path": str(tmp_path / "made")}}
    with pytest.raises(InputError, match=cause):
        using({"filters": [stage]})
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("how", "logged"),
    [
        ("raise", "strategy_failed: bad: RuntimeError('on purpose')"),
        ("lie", "strategy_failed: bad: Nonsense("),
        ("exit", "strategy_failed: its process ended"),
        ("loop", "strategy_overran"),
    ],
)
@in_loop
async def test_topology_answers_for_a_stage_that_misbehaves(
    how, logged, tmp_path, monkeypatch, caplog
):
    monkeypatch.syspath_prepend(install_unruly(tmp_path))
    bad = {"binder": {"name": "unruly", "options": {"how": how}}}
    async with node(config={"strategies": {"bad": bad}}) as n:
        assert n.quality(await n.admit(gpus=2, nics=2, strategy="bad")).gpudirect_pairs == 2
        await eventually(lambda: logged in caplog.text)


@in_loop
async def test_a_slow_stage_is_waited_for_and_one_that_hangs_is_skipped_until_it_is_well(
    tmp_path, monkeypatch, caplog
):
    caplog.set_level(logging.INFO)
    monkeypatch.syspath_prepend(install_unruly(tmp_path))
    (pause := tmp_path / "pause").write_text("0.2")
    slow = {"sorters": [{"name": "dawdling", "options": {"file": str(pause)}}]}
    async with node(config={"strategies": {"slow": slow}}) as n:

        async def gpu():
            [got] = await n.admit(gpus=1, name="p", uid=str(next(n.numbers)), strategy="slow")
            await n.delete("p")
            return got

        assert await gpu() == "GPU7"
        pause.write_text("60")
        assert [await gpu(), await gpu()] == ["GPU0", "GPU0"]
        assert caplog.text.count("strategy_overran: no answer") == 1
        assert caplog.text.count("strategy_overran: skipped") == 1
        pause.write_text("0")
        await eventually(lambda: "The strategy slow answers in time again" in caplog.text)
        assert await gpu() == "GPU7"


@pytest.fixture
def dawdling(tmp_path, monkeypatch):
    """Makes a config whose strategy takes this many seconds."""
    monkeypatch.syspath_prepend(install_unruly(tmp_path))

    def config(seconds):
        (pause := tmp_path / f"pause-{seconds}").write_text(str(seconds))
        return using({"sorters": [{"name": "dawdling", "options": {"file": str(pause)}}]})

    return config


@pytest.fixture
def children(monkeypatch):
    started, start = [], Child.start
    monkeypatch.setattr(Child, "start", lambda child: started.append(child) or start(child))
    return started


def using(stages):
    return LoadedConfig.parse(json.dumps({"strategy": "mine", "strategies": {"mine": stages}}), "")


async def decided(sandbox, loaded, gpus=1, seconds=None):
    resources = build_resources(Snapshot(machine=by_name(MACHINES["hgx-h100"]())), loaded.config)
    request = first_request({GPU: gpus}, free_ids(resources))
    return await sandbox.decide(request, resources, loaded.strategies, seconds)


@in_loop
async def test_a_start_that_hangs_holds_up_no_config_and_no_call_and_is_given_up(
    dawdling, tmp_path, caplog
):
    loaded = dawdling(0)
    (tmp_path / "sitecustomize.py").write_text("import signal; signal.pause()")
    async with Sandbox(0.01, load_seconds=0.01) as sandbox:
        await asyncio.wait_for(sandbox.load(loaded), 5)
        [fallback] = (await decided(sandbox, loaded)).fallbacks
        assert fallback.cause == "strategy_starting"
    async with Sandbox(0.01, start_seconds=0.01) as sandbox:
        await sandbox.load(loaded)
        assert "did not start: it gave no answer in 0.01 s" in caplog.text


@in_loop
async def test_the_answer_to_a_cancelled_call_is_not_taken_for_the_next(dawdling):
    async with Sandbox(30, load_seconds=30) as sandbox:
        await sandbox.load(loaded := dawdling(0))
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await decided(sandbox, loaded, gpus=1)
        decision = await decided(sandbox, loaded, gpus=2)
        assert (len(decision.answer), decision.fallbacks) == (2, ())


@in_loop
async def test_a_process_that_has_ended_is_replaced_at_once(dawdling, children):
    loaded = using({"binder": {"name": "unruly", "options": {"how": "exit"}}})
    async with Sandbox(30) as sandbox:
        await sandbox.load(loaded)
        await decided(sandbox, loaded)
        await eventually(lambda: len(children) == 2)


@in_loop
async def test_a_new_config_gets_a_new_chance_and_the_old_ones_processes_end(dawdling, children):
    async with Sandbox(0.01, load_seconds=30) as sandbox:
        await sandbox.load(hanging := dawdling(60))
        await decided(sandbox, hanging)
        await sandbox.load(mended := dawdling(0))
        assert (await decided(sandbox, mended, seconds=30)).answer == ("GPU7",)
        await eventually(lambda: sum(child.alive for child in children) == 1)


@in_loop
async def test_a_call_is_answered_even_if_its_stages_leave_the_config_meanwhile(dawdling):
    async with Sandbox(0.01, load_seconds=30) as sandbox:
        await sandbox.load(hanging := dawdling(60))
        decision, _ = await asyncio.gather(decided(sandbox, hanging), sandbox.load(using({})))
        assert decision.answer == ("GPU0",)
