import logging
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemon import node
from tests.support.plugin import eventually, in_loop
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
        assert "no_fit: mine: no NUMA node has enough free devices" in caplog.text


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
        assert logged in caplog.text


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
