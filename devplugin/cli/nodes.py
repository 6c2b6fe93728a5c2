"""`devplugin nodes`: the cluster's free devices, and where a request fits."""

import asyncio
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import msgspec

from devplugin.cli import options
from devplugin.cli.options import flag, json_text
from devplugin.extender.cache import ClusterCache
from devplugin.extender.summary import simple_request, summarise
from devplugin.extender.verdict import PodRequest
from devplugin.kube import Api, ApiError, connect_as_user
from devplugin.kube.pods import get_pod
from devplugin.model import InputError, PodName, PodSpec
from devplugin.placement.rails import parse_rails
from devplugin.placement.requirements import check_requirements
from devplugin.resources import Resources

_KEYS = "topology.kubernetes.io/zone,topology.kubernetes.io/rack,nvidia.com/gpu.clique"
_COUNT = click.IntRange(min=0, max=1 << 20)


@click.command("nodes")
@flag("--kubeconfig", type=options.PATH, help="By default it is found as kubectl finds it.")
@flag("--context", help="The kubeconfig's context, in place of its current one.")
@flag("--by", metavar="LABEL,...", default=_KEYS, help="The tree's levels, widest first.")
@flag(
    "--gpus",
    cls=options.GpuCount,
    type=_COUNT,
    default=0,
    help="Say where a container with so many GPUs fits.",
)
@flag("--nics", type=_COUNT, default=0, help="And so many NICs.")
@options.rails
@flag("--require", metavar="WORD,...", default="", help="As `devplugin/require` would.")
@flag("--pod", metavar="[NAMESPACE/]NAME", help="Say where this pod's devices fit.")
@flag("--unhealthy", is_flag=True, help="List only nodes that are not known to be well.")
@options.output
def command(
    kubeconfig: Path | None,
    context: str | None,
    by: str,
    gpus: int,
    nics: int,
    rails: str,
    require: str,
    pod: str | None,
    unhealthy: bool,
    output: str,
) -> None:
    """Show the cluster's GPU nodes as a tree, with their free and their sick devices.

    It judges devices alone: not CPU, memory, taints or affinities.
    """
    if pod and (gpus or nics or rails):
        raise InputError("--pod says what is wanted; leave out --gpus and --nics, and --rails")
    if require and not (pod or gpus or nics):
        raise InputError("--require needs a request; give --gpus, --nics or --pod")
    if parse_rails(rails, "--rails") and not (gpus or nics):
        raise InputError("--rails needs a request; give --gpus or --nics")
    asked = PodSpec(name=PodName("", ""), uid="", containers=(), rails=rails, require=require)
    if not pod:
        check_requirements(asked, "--require")
    cache, spec = asyncio.run(_list_cluster(connect_as_user(kubeconfig, context), pod))
    if spec:
        if not spec.wants_devices:
            raise InputError(f"--pod: {spec.name} asks for no devices")
        check_requirements(spec)
        cache.count_pod(spec.uid, None)  # if it is running, its own devices are free to it
        asked = replace(spec, require=f"{spec.require} {require}")
        check_requirements(asked, "--require")
    query = partial(_request, PodRequest.of(asked), gpus, nics) if spec or gpus or nics else None
    found = summarise(cache, list(dict.fromkeys(options.words(by))), query)
    if_none = "Every node is well." if found.nodes else "No node has GPUs or RDMA NICs."
    if unhealthy:
        found = replace(found, nodes=[node for node in found.nodes if not node.is_well])
    if output == "json":
        click.echo(json_text(found))
    else:
        from devplugin.cli.render import nodes_report

        nodes_report.show(found, if_none)


def _request(pod: PodRequest, gpus: int, nics: int, resources: Resources) -> PodRequest:
    """The pod, with one container of so many GPUs and NICs if it has none of its own."""
    return pod._replace(
        containers=pod.containers or simple_request(gpus, nics, resources).containers
    )


async def _list_cluster(api: Api, pod: str | None) -> tuple[ClusterCache, PodSpec | None]:
    cache, spec = ClusterCache(), None
    what = "list the nodes and pods"
    try:
        for watch in cache.watches(api):
            await watch.list_once()
        if pod:
            namespace, _, name = pod.rpartition("/")
            pod_name = PodName(namespace or api.namespace, name)
            what = f"get the pod {pod_name}"
            spec = (await get_pod(api, pod_name, 10)).to_model()
    except (ApiError, msgspec.DecodeError) as error:
        raise InputError(f"cannot {what}: {error}") from None
    finally:
        await api.close()
    return cache, spec
