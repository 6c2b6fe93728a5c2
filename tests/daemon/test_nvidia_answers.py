"""Our answers over gRPC beside those recorded from NVIDIA's plugin."""

import json
from dataclasses import replace

import pytest
from google.protobuf.json_format import MessageToDict

from devplugin.frontends.deviceplugin import deviceplugin_pb2 as pb
from devplugin.model import Machine, Snapshot
from devplugin.tools.simulator import PluginFault
from devplugin.topology.builtin import MACHINES
from tests.support.daemon import bench
from tests.support.plugin import in_loop

SETTINGS = {
    "envvar": {},
    "index": {"handover": {"ids": "index"}},
    "volume-mounts": {"handover": {"via": "volume-mounts"}},
    "envvar+volume-mounts": {"handover": {"via": ["envvar", "volume-mounts"]}},
    "specs": {"handover": {"deviceSpecs": True, "deviceRoot": "/run/nvidia/driver"}},
    "extras": {"handover": {"gds": True, "gdrcopy": True}},
    "replicas": {"timeSlicing": {"replicas": 4}},
    "renamed+fail": {"timeSlicing": {"replicas": 4, "rename": True, "refuseMoreThanOne": True}},
    "cdi-annotations": {"handover": {"via": "cdi-annotations"}},
    "cdi-cri": {"handover": {"via": "cdi-cri"}},
}


@pytest.mark.parametrize("case", SETTINGS)
@in_loop
async def test_they_differ_only_where_the_docs_say(corpus, case):
    recorded = json.loads((corpus / "nvidia-allocate-answers.json").read_text())
    assert recorded.keys() == SETTINGS.keys()
    theirs = recorded[case]
    stem = theirs["request"][0].partition("::")[0][:-1]
    machine = Machine.build(replace(g, id=f"{stem}{g.index}") for g in MACHINES["dgx-a100"]().gpus)
    async with bench(config={"gpus": SETTINGS[case]}) as n, n.serving(Snapshot(machine=machine)):
        assert len(await n.kubelet.wait_for(theirs["resource"])) == theirs["count"]
        client = n.kubelet.registry.clients[theirs["resource"]]
        if "error" in theirs["response"]:
            with pytest.raises(PluginFault, match="may ask for only 1, not 2"):
                await client.allocate(theirs["request"])
            return
        request = pb.AllocateRequest()
        request.container_requests.add(devices_ids=theirs["request"])
        answer = pb.AllocateResponse.FromString(await client.call("Allocate", request))
    [ours] = MessageToDict(answer)["containerResponses"]
    [expected] = theirs["response"]["containerResponses"]
    gpus = ",".join(dict.fromkeys(each.partition("::")[0] for each in theirs["request"]))
    expected.setdefault("envs", {}).update(DEVPLUGIN_GPUS=gpus, DEVPLUGIN_NUMA_NODES="3")
    if case == "index":
        expected["envs"]["NVIDIA_VISIBLE_DEVICES"] = "0,1"  # their order varies
    elif case == "extras":
        del expected["envs"]["NVIDIA_MOFED"]
    elif case == "cdi-annotations":
        [key] = ours["annotations"]
        [names] = expected["annotations"].values()
        expected["annotations"] = {"cdi.k8s.io/" + key.partition("/")[2]: names}
    assert ours == expected
