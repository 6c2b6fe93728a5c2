"""CUDA's outcomes, through the real child and binding, over a stand-in library."""

import asyncio
import os
from dataclasses import replace
from pathlib import Path

import pytest
from msgspec import structs

from devplugin.model import Machine, Vitals
from devplugin.tools.doctor.examination import cuda_candidates, cuda_trial, judge
from devplugin.tools.doctor.facts import NO_KUBELET, Holders, UnknownFact
from devplugin.tools.doctor.report import Skip
from tests.support.cuda import StandInCuda
from tests.support.node import CRASH, HANG
from tests.tools.doctor.sound import DRIVER, results, text


@pytest.fixture
def library(sound, tmp_path, monkeypatch):
    """One that the loader finds first, as a toolkit's compat folder does."""
    folder = tmp_path / "cuda/compat"
    monkeypatch.setitem(os.environ, "LD_LIBRARY_PATH", str(folder))
    return StandInCuda(folder, sound.machine)


def tried(facts, gpus=None, seconds=30):
    trial = asyncio.run(cuda_trial(gpus or facts.machine.gpus, Path("/"), seconds))
    return replace(facts, cuda=trial)


@pytest.mark.parametrize(
    ("how", "words"),
    [
        (802, "nvidia-fabricmanager"),
        (803, f"stale compat library, unfit for the kernel module {DRIVER}"),
        (804, "no forward compatibility"),
        (CRASH, "ended with status"),
        (HANG, "hangs"),
    ],
)
def test_a_failed_start_has_its_own_advice_and_exit_code(sound, library, how, words):
    library.fail("cuInit", how)
    facts = tried(sound, seconds=0.5 if how == HANG else 30)
    assert words in text(results(facts)["cuda.start"])
    assert results(facts)["cuda.peer-access"].status == "skipped"
    assert judge(facts).exit_code == 3


def test_only_the_given_gpus_are_tried_and_a_pair_without_peer_access_fails(sound, library):
    gpus = sound.machine.gpus[2:5]
    library.deny_peer_access(gpus[0].id, gpus[2].id)
    facts = tried(sound, gpus)
    assert set(facts.cuda.outcome.gpus) == {gpu.id for gpu in gpus}
    assert library.contexts == set()
    assert "not tried on GPU0, GPU1, GPU5" in text(results(facts)["cuda.start"])
    assert results(facts)["cuda.peer-access"].findings[0].subjects == ("GPU2-GPU4",)
    assert judge(facts).exit_code == 1


def test_a_gpu_that_cuda_missed_and_that_has_gone_since_is_named_by_its_id(sound):
    trial = replace(sound.cuda, tried=(*sound.cuda.tried, "GPU-gone"))
    assert results(replace(sound, cuda=trial))["cuda.start"].findings[0].subjects == ("GPU-gone",)


def test_a_held_gpu_is_left_alone(sound):
    first, *rest = sound.machine.gpus
    facts = replace(sound, holders=Holders(devices=frozenset({first.id})))
    assert cuda_candidates(facts, even_held=False) == rest
    assert cuda_candidates(facts, even_held=True) == [first, *rest]


@pytest.mark.parametrize(
    "doubt",
    [
        {"holders": Holders(error="timeout")},
        {"holders": UnknownFact("may not be read")},
        {"holders": NO_KUBELET, "in_pod": True},
    ],
)
def test_no_gpu_is_tried_when_the_holders_are_in_doubt(sound, doubt):
    with pytest.raises(Skip, match="--cuda all"):
        cuda_candidates(replace(sound, **doubt), even_held=False)


def test_a_gpu_that_is_lost_or_in_mig_mode_is_not_tried(sound):
    lost, divided, *rest = sound.machine.gpus
    machine = Machine.build([lost, replace(divided, mig=()), *rest])
    vitals = sound.snapshot.vitals | {lost.id: Vitals(lost=True)}
    facts = replace(sound, snapshot=structs.replace(sound.snapshot, machine=machine, vitals=vitals))
    assert cuda_candidates(facts, even_held=True) == rest


def test_cuda_is_skipped_when_pods_hold_every_gpu(sound):
    facts = replace(sound, holders=Holders(devices=frozenset(sound.machine.devices)))
    with pytest.raises(Skip, match="pods hold every GPU"):
        cuda_candidates(facts, even_held=False)
