import json

import pytest
from click.testing import CliRunner

from devplugin.cli import main
from devplugin.config import Config
from devplugin.model import InputError, Machine, Snapshot
from devplugin.placement.rails import parse_rails
from devplugin.placement.requirements import requirements_met
from devplugin.resources import build_resources
from devplugin.topology.builtin import MACHINES
from tests.support.cluster import RAILS, Plugin
from tests.support.daemon import node
from tests.support.plugin import GPU, NIC, container, in_loop, pod

UPPER_HALF = {"GPU4", "GPU5", "GPU6", "GPU7", "mlx5_5", "mlx5_6", "mlx5_7", "mlx5_8"}


@pytest.mark.parametrize("text", ["0-2,5", " 5\t0,1-2, \r\n", "0-1,1-2,05"])
def test_a_list_reads_however_it_is_spaced(text):
    assert parse_rails(text) == {0, 1, 2, 5}


@pytest.mark.parametrize("text", ["3-0", "-1", "0-", "a", "0-99999999", "٣", "0," * 200])
def test_anything_else_is_refused(text):
    with pytest.raises(InputError, match="devplugin/rails: "):
        parse_rails(text)


@pytest.mark.parametrize(
    ("machine", "count", "second"),
    [
        ("hgx-h100", 8, {"GPU1", "mlx5_1"}),
        ("dgx-a100", 8, {"GPU1", "mlx5_1"}),  # two of each on a switch
        ("dgx-1", 4, {"GPU2", "GPU3", "mlx5_1"}),
        ("aws-p5", 32, {"GPU0", "rdmap5s0"}),
    ],
)
def test_a_rail_is_one_link_and_the_gpus_that_it_serves(machine, count, second):
    rails = Plugin(machine).parts[0].rails
    assert (len(rails), rails[1]) == (count, second)


@pytest.mark.parametrize("machine", ["hgx-h100", "dgx-a100"])
def test_faults_and_selectors_shift_no_position(machine):
    config = "{gpus: {exclude: [{name: GPU2}]}, nics: {exclude: [{name: mlx5_0}]}}"
    troubled = Plugin(machine, config, sick=("mlx5_1",))
    assert troubled.parts[0].rails == Plugin(machine).parts[0].rails


@pytest.mark.parametrize("machine", ["hgx-h100", "dgx-a100"])
def test_a_node_that_has_never_seen_one_of_its_nics_has_no_rails_rather_than_wrong_ones(machine):
    whole = MACHINES[machine]()
    lacking = Machine.build(whole.gpus, [nic for nic in whole.nics if nic.name != "mlx5_1"])
    assert build_resources(Snapshot(machine=lacking), Config()).rails == ()


@pytest.mark.parametrize("strategy", ["topology", "affinity", "spread", "first-fit"])
@pytest.mark.parametrize("order", [(GPU, NIC), (NIC, GPU)])
@in_loop
async def test_a_pod_gets_the_rails_that_it_names(strategy, order):
    async with node(config=RAILS) as n:
        assert await n.admit(4, 4, order, rails="4-7", strategy=strategy) == UPPER_HALF


@in_loop
async def test_a_pod_whose_rail_is_taken_gets_the_others_and_is_told():
    async with node(config=RAILS) as n:
        await n.admit(1, 1, rails="4")
        assert len(await n.admit(4, 4, name="job", rails="4-7") & UPPER_HALF) == 6
        event = await n.event("PlacementDegraded", "job")
        assert "GPUs and NICs off the pod's rails: 2, against 0" in event["message"]


def test_nvlink_comes_first():
    command = "explain --topology=pcie-bridged --gpus=2 --rails=0 --idle --output=json"
    got = json.loads(CliRunner().invoke(main, command.split()).output)
    assert (got["quality"]["nvlink_pairs"], got["quality"]["off_rails"]) == (1, 1)


@in_loop
async def test_required_rails_come_before_nvlink_and_cost_no_warning():
    async with node("pcie-bridged") as n:
        assert await n.admit(2, 1, rails="0", require="rails") == {"GPU0", "GPU1", "mlx5_0"}
        assert (await n.status())["decisions"][-1]["shortfall"] == []


def test_each_container_stays_on_the_rails_even_where_it_could_be_nearer_elsewhere():
    spec = pod("p", container("a", gpus=2, nics=2), container("b", gpus=2, nics=2), rails="1,5-7")
    held = Plugin().forecast(spec)
    assert {*held["a"][GPU], *held["b"][GPU]} == {"GPU1", "GPU5", "GPU6", "GPU7"}


def test_a_pools_nics_do_not_fail_the_requirement():
    plugin = Plugin(config="nics: {pools: {mode: pool, shares: 2}}")
    spec = pod("p", container(gpus=2, nics=1), rails="2-3")
    assert "rails" in requirements_met(plugin.parts[0], spec, plugin.forecast(spec))
