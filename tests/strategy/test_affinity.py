import json
import random
from dataclasses import replace

from devplugin.model import AffinityLevel, Gpu, Machine, NoFit
from devplugin.strategy.binders import AffinityBinder
from devplugin.strategy.pipeline import bind
from devplugin.topology.builtin import MACHINES
from tests.strategy.test_topology import every_set
from tests.support.machines import by_name, granted, random_machine, random_request, request


def grouped(devices, levels):
    machine = Machine.build(Gpu(id=name, name=name, index=n) for n, name in enumerate(devices))
    declared = (
        AffinityLevel(name=str(n), groups=tuple(map(frozenset, groups)))
        for n, groups in enumerate(levels)
    )
    return replace(machine, levels=tuple(declared))


def touched(level, chosen):
    alone = chosen.difference(*level.groups)
    return sum(bool(group & chosen) for group in level.groups) + len(alone)


def test_touches_the_fewest_groups_loosest_level_first():
    rng = random.Random(1)
    for _ in range(150):
        machine = random_machine(rng, rng.randint(1, 6), rng.randint(0, 4))
        asked = random_request(rng, machine)

        def spans(chosen, levels=machine.levels):
            return [touched(level, chosen) for level in reversed(levels)]

        assert spans(granted(bind(asked, AffinityBinder()))) == min(map(spans, every_set(asked)))


def test_fills_a_started_group_before_it_opens_a_whole_one():
    machine = grouped("abcdef", [["ab", "cd", "ef"]])
    assert granted(bind(request(machine, 1, busy="c"), AffinityBinder())) == {"d"}


def test_keeps_nics_in_their_gpus_groups():
    machine = by_name(MACHINES["hgx-h100"]())
    placement = bind(request(machine, 1, 1, busy=["GPU0", "mlx5_1"]), AffinityBinder())
    assert granted(placement) == {"GPU2", "mlx5_2"}


def test_meets_the_non_strict_cases_of_another_binder(corpus):
    cases = json.loads((corpus / "affinity-cases.json").read_text())["cases"]
    cases = [case for case in cases if not case["strict"]]
    assert cases
    for case in cases:
        machine, expect = grouped(case["devices"], case["levels"]), case["expect"]
        busy = set(case["devices"]) - set(case["available"])
        asked = request(machine, case["size"], busy=busy, must=case["must_include"])
        answer = bind(asked, AffinityBinder())
        assert isinstance(answer, NoFit) == ("error" in expect), case["id"]
        if "exact" in expect:
            assert granted(answer) == set(expect["exact"]), case["id"]
        if span := expect.get("groups_touched"):
            assert touched(machine.levels[span["level"]], granted(answer)) == span["count"]
