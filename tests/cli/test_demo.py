import random
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
import yaml

from devplugin.cli.demo import CHART_CONFIG
from devplugin.cli.render.verdict import verdict
from devplugin.config import Config, loads
from devplugin.model import Distance, Machine, Snapshot
from devplugin.resources import build_resources
from devplugin.strategy.registry import Strategies
from devplugin.tools.simulator.churn import PODS, Offer, Size, Totals, play, stream
from devplugin.topology.builtin import MACHINES
from tests.cli.test_commands import run
from tests.support.machines import random_machine, with_mig

HGX = MACHINES["hgx-h100"]()


def demo(*flags):
    result = run("demo", *flags)
    assert result.exit_code == 0, result.output
    return " ".join(result.output.split())


def played(machine, config=CHART_CONFIG, pods=60):
    config = loads(config, "config", Strategies) if isinstance(config, str) else config
    offer, rng = Offer.of(build_resources(Snapshot(machine=machine), config)), random.Random(1)
    return offer, play(offer, Strategies(config), list(stream(offer.size, rng))[:pods], rng)


def test_the_demo_ends_with_the_verdict_that_the_docs_give():
    output = demo()
    assert "GPUDirect pairs 7 of 7 4 of 7" in output
    assert "Separate plugins are a model" in output
    page = (Path(__file__).parents[2] / "docs/performance.md").read_text()
    row = re.search(r"demo's 300 pods \| (\d+)/(\d+) \| (\d+)/\2 \| \2/\2", page)
    separate, possible, policy = map(int, row.groups())
    assert f"GPUDirect pairs {separate} {policy} {possible} {possible}" in output
    assert output.endswith(
        f"Verdict: worth it. This machine loses {1 - separate / possible:.0%} of its GPUDirect "
        f"pairs under separate plugins, {1 - policy / possible:.0%} with a NUMA policy, and 0% "
        "under devplugin. Of its NVLinks it loses none."
    )


def test_the_demo_counts_every_nic_where_a_gpu_has_several():
    output = demo("--topology=aws-p5")
    assert "NICs on a GPU's switch 28 of 28 16 of 28" in output
    assert re.search(r"Of its NICs on a GPU's switch it loses 4\d%, 2\d% and 0%\.", output)


def test_without_a_config_the_demo_offers_what_the_chart_would():
    values = (Path(__file__).parents[2] / "deploy/helm/devplugin/values.yaml").read_text()
    assert msgspec.convert(yaml.safe_load(values)["configs"]["default"], Config) == CHART_CONFIG


def test_the_demo_serves_a_configs_own_names_devices_and_strategy(tmp_path):
    (path := tmp_path / "config.yaml").write_text("""
        strategies: {"[bold]mine": {binder: topology}}
        gpus: {strategy: "[bold]mine", pools: [{resource: example.com/h100}]}
        nics: {pools: [{resource: example.com/ib, include: [rails], strategy: topology}]}
        health: {cordon: [GPU7]}
    """)
    output = demo("--config", path)
    assert "share out 7 example.com/h100 and 8 example.com/ib." in output
    assert "Pod [bold]mine first-fit" in output
    assert "GPU7" not in output
    assert "GPUDirect pairs 6 of 6 4 of 6" in output
    assert "Pod spread first-fit" in demo("--config", path, "--strategy=spread")


def test_the_model_agrees_with_a_real_kubelet():
    """There, 60 pods got 75 of 155 pairs from separate plugins, and 104 with `best-effort`."""
    _, totals = played(HGX, pods=PODS)
    shares = [total["gpudirect_pairs"] / totals.possible["gpudirect_pairs"] for total in totals]
    assert shares == [pytest.approx(75 / 155, abs=0.08), pytest.approx(104 / 155, abs=0.08), 1, 1]


@pytest.mark.parametrize("size", [Size(8, 8), Size(8, 1), Size(3, 0), Size(1, 4), Size(16, 5)])
def test_every_pod_of_the_stream_fits_beside_those_that_stay(size):
    running = {}
    for number, pod in enumerate(stream(size, random.Random(1))):
        running = {n: each for n, each in running.items() if n not in pod.after} | {
            number: pod.size
        }
        assert sum(each.gpus for each in running.values()) <= size.gpus
        assert sum(each.nics for each in running.values()) <= size.nics
        assert pod.size.gpus
    assert number == PODS - 1


@pytest.mark.parametrize("seed", range(8))
def test_any_machine_gets_a_verdict_and_no_contender_more_than_is_possible(seed):
    rng = random.Random(seed)
    offer, totals = played(random_machine(rng, rng.randint(1, 8), rng.randint(0, 9)), pods=20)
    assert all(total <= totals.possible for total in totals)
    assert re.search("this machine (loses|has nothing)", verdict(offer, totals), re.IGNORECASE)


def flat(machine):
    return Machine.build(machine.gpus, machine.nics, distance=lambda a, b: Distance.PHB)


ALL_MIG = with_mig(HGX, {gpu.name: ["7g.80gb"] for gpu in HGX.gpus})


@pytest.mark.parametrize(
    ("machine", "config", "words"),
    [
        (flat(HGX), "{}", "nothing to gain .* equally far from every GPU .PHB.* If it is a VM"),
        (replace(HGX, nics=()), "{}", "nothing to gain .* no RDMA NIC.* `lstopo --of xml`"),
        (Machine.build(nics=HGX.nics), "{}", "nothing to gain in placement: it shows no GPU.$"),
        (MACHINES["gb200"](), "{}", r"loses \d\d% of its same-NUMA .* shows no GPUDirect pair"),
        (HGX, "nics: {pools: [{mode: pool, shares: 8}]}", "^not simulated.* whole NICs"),
        (ALL_MIG, "gpus: {mig: single}", "^not simulated.* whole GPUs"),
    ],
)
def test_the_verdict_says_why_there_is_little_or_nothing_to_gain(machine, config, words):
    assert re.search(words, verdict(*played(machine, config)))


def test_the_verdict_says_where_a_numa_policy_is_enough():
    assert verdict(*played(MACHINES["pcie-bridged"]())).startswith("worth it if you run no NUMA")


def test_the_verdict_is_on_the_configs_strategy_and_first_fit_loses_pairs():
    assert re.search(r"and [1-9]\d*% under devplugin", verdict(*played(HGX, "strategy: first-fit")))


def test_a_few_points_are_little_to_gain():
    totals = Totals(*(Counter(gpudirect_pairs=count) for count in (58, 61, 64, 100)))
    assert verdict(played(HGX, pods=1)[0], totals).startswith(
        "little to gain. This machine loses 42%"
    )
