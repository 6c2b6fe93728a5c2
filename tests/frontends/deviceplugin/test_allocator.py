"""The kubelet never names its topology hint. It shows in the IDs that a call offers or requires."""

from unittest.mock import AsyncMock, Mock

import pytest

from devplugin.frontends.deviceplugin.allocator import Allocator
from devplugin.frontends.deviceplugin.identify import Identified
from devplugin.model import Container, Snapshot
from devplugin.node.config_source import LoadedConfig
from devplugin.node.sandbox import Sandbox
from devplugin.node.state import Node
from devplugin.node.store import AllocationStore
from devplugin.node.timeouts import NodeTimeouts
from devplugin.topology.builtin import MACHINES
from tests.support.machines import by_name
from tests.support.plugin import GPU, eventually, in_loop, pod

ALL, FAR = ["GPU0", "GPU1", "GPU2", "GPU3"], ["GPU2", "GPU3"]
KNOWN = {"pod_spec": pod("p")}


@pytest.mark.parametrize(
    ("available", "required", "container", "hint", "held"),
    [
        (ALL, [], KNOWN, None, set()),
        (FAR, [], KNOWN, {1}, set()),  # a whole NUMA node is missing
        (ALL[1:], [], KNOWN, None, {"GPU0"}),  # one device is
        (ALL, FAR, KNOWN, {1}, set()),  # the hinted node has too few
        (ALL, FAR, KNOWN | {"reusable": {GPU: frozenset(FAR)}}, None, set()),
        (ALL, FAR, {}, None, set()),  # without a spec, they may be an init container's too
    ],
)
@in_loop
async def test_the_available_ids_reveal_the_hint_and_what_others_hold(
    available, required, container, hint, held, tmp_path
):
    timeouts, observer = NodeTimeouts(), Mock()
    store = AllocationStore(tmp_path, Mock(), None, timeouts)
    node = Node(
        LoadedConfig.parse("version: 1", ""),
        store,
        Mock(faults=lambda: None),
        timeouts,
        False,
        None,
    )
    found = Identified(Container(wants={GPU: 2}, **container), ())
    allocator = Allocator(
        node, store, Mock(identify=AsyncMock(return_value=found)), Sandbox(1), observer, timeouts
    )
    node.observe(Snapshot(machine=by_name(MACHINES["gb200"]()), described=True))
    await allocator.prefer(GPU, available, required, 2)
    await eventually(lambda: observer.decided.called)
    assert observer.decided.call_args.args[0].request.numa_hint == hint
    assert node.state.allocations.held_ids(GPU) == held
