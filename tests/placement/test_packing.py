import itertools
import random

from devplugin.model import ContainerSpec, Role
from devplugin.placement.packing import viable

MEMORY = "devplugin/gpu-memory"


def asking(sizes, roles=()):
    pairs = itertools.zip_longest(sizes, roles, fillvalue=Role.APP)
    return [ContainerSpec(name="", role=role, wants={MEMORY: size}) for size, role in pairs]


def is_admitted(free, containers, gpus):
    """Plays the kubelet, which hands on an init container's units before any others."""
    free, reusable = dict(free), []
    for container, gpu in zip(containers, gpus, strict=True):
        size = container.wants[MEMORY]
        fresh = max(0, size - len(reusable))
        if set(reusable) - {gpu} or fresh > free[gpu]:
            return False
        free[gpu] -= fresh
        reusable += [gpu] * fresh
        if container.role is not Role.INIT:
            del reusable[:size]
    return True


def test_equals_trying_every_assignment():
    rng, fitted = random.Random(1), 0
    for _ in range(300):
        free = {gpu: rng.randint(4, 12) for gpu in "abc"}
        sizes = [rng.randint(1, 8) for _ in range(rng.randint(2, 6))]
        containers = asking(sizes, rng.choices([Role.INIT, Role.SIDECAR], k=rng.randint(0, 2)))
        every = itertools.product(free, repeat=len(sizes))
        expected = {gpus[0] for gpus in every if is_admitted(free, containers, gpus)}
        assert set(viable(free, containers, MEMORY)) == expected
        fitted += 0 < len(expected) < 3
    assert fitted > 50


def test_a_pod_that_fills_eight_gpus_exactly_fits_in_any_order():
    rng = random.Random(1)
    for _ in range(20):
        free = dict.fromkeys(range(8), 80)
        cuts = ([0, *sorted(rng.sample(range(1, 80), rng.randint(1, 2))), 80] for _ in free)
        sizes = [end - start for each in cuts for start, end in itertools.pairwise(each)]
        rng.shuffle(sizes)
        for n, size in enumerate(sizes):
            free[rng.choice(viable(free, asking(sizes[n:]), MEMORY))] -= size
        assert set(free.values()) == {0}
