import grpc

from devplugin.kube import podresources_pb2 as pb
from devplugin.kube.podresources import PodResources
from devplugin.model import PodName
from devplugin.model.numa import Block, Pinned, Unit
from devplugin.system.sockets import serve
from tests.support.plugin import in_loop, short_folder


def answering(message):
    async def answer(request, context):
        return message.SerializeToString()

    return grpc.unary_unary_rpc_method_handler(answer)


@in_loop
async def test_namesakes_add_up_and_a_pods_own_memory_covers_its_containers():
    on_1 = {"nodes": [{"ID": 1}]}
    container = {
        "cpu_ids": [4],
        "memory": [{"memory_type": "memory", "size": 3, "topology": on_1}],
        "devices": [
            {"resource_name": "a/near", "device_ids": ["x"], "topology": on_1},
            {"resource_name": "a/nowhere", "device_ids": ["y"]},
        ],
    }
    own = [{"memory_type": "memory", "size": 8, "topology": on_1}]
    pods = [
        pb.PodResources(namespace="n", name="p", containers=[container], **more).SerializeToString()
        for more in ({}, {"cpu_ids": [4, 5], "memory": own})
    ]
    methods = {
        "List": answering(pb.ListPodResourcesResponse(pod_resources=pods)),
        "GetAllocatableResources": answering(pb.AllocatableResourcesResponse(cpu_ids=[4, 5, 6])),
    }
    with short_folder() as root:
        (root / "pod-resources").mkdir()
        handler = grpc.method_handlers_generic_handler("v1.PodResourcesLister", methods)
        server = await serve(root / "pod-resources/kubelet.sock", handler)
        async with PodResources(root) as resources:
            inventory = await resources.inventory(10)
        await server.stop(None)
    assert inventory.allocatable == Pinned(cpus=frozenset({4, 5, 6}))
    assert inventory.pods == {
        PodName("n", "p"): Pinned(
            cpus=frozenset({4, 5}),
            memory=(Block("memory", 3, (1,)), Block("memory", 8, (1,))),
            units=frozenset({Unit("a/near", "x", 1)}),
        )
    }
