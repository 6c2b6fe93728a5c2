"""The variables that name a container's GPUs and the CPUs near them, for `numactl` or `taskset`."""

from devplugin.edits.grant import Grant
from devplugin.edits.values import ContainerEdits
from devplugin.model import Snapshot
from devplugin.model.numa import cpu_list


def edits_for(grant: Grant, snapshot: Snapshot) -> ContainerEdits:
    """A variable is left out unless it is known for every GPU."""
    gpus = [entry.device for entry in grant.all_gpus]
    nodes = {gpu.numa_node for gpu in gpus}
    env = {
        "DEVPLUGIN_GPUS": ",".join(entry.candidate_id for entry in grant.all_gpus),
        "DEVPLUGIN_NUMA_NODES": "" if None in nodes else ",".join(sorted(map(str, nodes), key=int)),
        "DEVPLUGIN_CPUS": cpu_list(snapshot.cpus_near(gpus)),
    }
    return ContainerEdits(env={name: value for name, value in env.items() if value})
