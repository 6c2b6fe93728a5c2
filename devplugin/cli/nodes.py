"""`devplugin nodes`: the cluster's free devices, and where a request fits."""

import asyncio
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click
import msgspec

from devplugin.cli import options
from devplugin.cli.options import flag
from devplugin.cli.render.json_text import json_text
from devplugin.extender import requirements
from devplugin.extender.fleet import Fleet
from devplugin.extender.main import connect
from devplugin.extender.survey import Inquiry, counted, survey
from devplugin.extender.verdict import Wish
from devplugin.kube import ApiError
from devplugin.kube.pods import get_pod
from devplugin.model import InputError, PodName, PodSpec

_KEYS = "topology.kubernetes.io/zone,topology.kubernetes.io/rack,nvidia.com/gpu.clique"
_COUNT = click.IntRange(min=0, max=1 << 20)


@click.command("nodes")
@options.kubeconfig
@flag("--by", metavar="LABEL,...", default=_KEYS, help="The tree's levels, widest first.")
@flag("--gpus", type=_COUNT, default=0, help="Say where a container with so many GPUs fits.")
@flag("--nics", type=_COUNT, default=0, help="And so many NICs.")
@flag("--require", metavar="WORD,...", default="", help="As `devplugin/require` would.")
@flag("--pod", metavar="[NAMESPACE/]NAME", help="Say where this pod's devices fit.")
@options.output
def command(
    kubeconfig: Path | None,
    by: str,
    gpus: int,
    nics: int,
    require: str,
    pod: str | None,
    output: str,
) -> None:
    """Show the cluster's GPU nodes as a tree, with what each has free.

    It judges devices alone: not CPU, memory, taints or affinities.
    """
    if pod and (gpus or nics):
        raise InputError("--pod says what is wanted; leave out --gpus and --nics")
    if require and not (pod or gpus or nics):
        raise InputError("--require needs a request; give --gpus, --nics or --pod")
    required = requirements.parse(require, "--require")
    fleet, spec = asyncio.run(_look(kubeconfig, pod))
    inquiry = Inquiry(partial(counted, gpus, nics), required) if gpus or nics else None
    if spec:
        if not spec.wants_devices:
            raise InputError(f"--pod: {spec.name} asks for no devices")
        fleet.book(spec.uid, None)  # if it is running, its own devices are free to it
        wish = Wish.of(spec)
        inquiry = Inquiry(lambda _: wish, required | requirements.parse(spec.require))
    found = survey(fleet, _words(by), inquiry)
    if output == "json":
        click.echo(json_text(found))
    else:
        from devplugin.cli.render import nodes_report

        nodes_report.show(found)


def _words(text: str) -> Sequence[str]:
    return list(dict.fromkeys(text.replace(",", " ").split()))


async def _look(kubeconfig: Path | None, pod: str | None) -> tuple[Fleet, PodSpec | None]:
    api, fleet, spec = connect(kubeconfig), Fleet(), None
    what = "list the nodes and pods"
    try:
        for watch in fleet.watches(api):
            await watch.list_once()
        if pod:
            namespace, _, name = pod.rpartition("/")
            what = f"get the pod {PodName(namespace or 'default', name)}"
            spec = (await get_pod(api, PodName(namespace or "default", name), 10)).to_model()
    except (ApiError, msgspec.DecodeError) as error:
        raise InputError(f"cannot {what}: {error}") from None
    finally:
        await api.close()
    return fleet, spec
