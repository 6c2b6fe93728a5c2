"""A stand-in for a pod's container. Run it under `unshare --mount`.

    container.py HOST_PATH:CONTAINER_PATH...

It keeps only those nodes in /dev/infiniband, tries an RDMA write on every NIC that sysfs shows,
and prints as JSON what arrived, or null for a NIC that it cannot open.
"""

import ipaddress
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from pyverbs import enums
from pyverbs.addr import AHAttr, GlobalRoute
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.pyverbs_error import PyverbsError
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, SendWR

PORT = 1


def keep_only(nodes):
    found = {inside: Path(host).stat() for host, inside in nodes}
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/dev/infiniband"], check=True)
    for inside, node in found.items():
        os.mknod(inside, node.st_mode, node.st_rdev)


def ipv4_gid_index(name):
    gids = Path(f"/sys/class/infiniband/{name}/ports/{PORT}/gids").iterdir()
    return next(
        int(g.name) for g in gids if ipaddress.IPv6Address(g.read_text().strip()).ipv4_mapped
    )


def write_in_loopback(context, index, message):
    """Writes between two queue pairs, and returns what the target's memory then holds."""
    access = enums.IBV_ACCESS_LOCAL_WRITE | enums.IBV_ACCESS_REMOTE_WRITE
    pd, cq = PD(context), CQ(context, 4)
    source, target = (MR(pd, len(message), access) for _ in range(2))
    kind = QPInitAttr(qp_type=enums.IBV_QPT_RC, scq=cq, rcq=cq, cap=QPCap())
    sender, receiver = QP(pd, kind), QP(pd, kind)
    route = GlobalRoute(dgid=context.query_gid(PORT, index), sgid_index=index)
    for pair, peer in (sender, receiver), (receiver, sender):
        state = QPAttr(port_num=PORT)
        state.ah_attr = AHAttr(port_num=PORT, is_global=1, gr=route)
        state.dest_qp_num, state.qp_access_flags = peer.qp_num, access
        state.timeout, state.retry_cnt = 18, 7
        pair.to_rts(state)

    source.write(message, len(message))
    piece = SGE(source.buf, len(message), source.lkey)
    work = SendWR(opcode=enums.IBV_WR_RDMA_WRITE, num_sge=1, sg=[piece])
    work.set_wr_rdma(target.rkey, target.buf)
    sender.post_send(work)
    deadline = time.monotonic() + 30
    while not (completions := cq.poll()[1]):
        assert time.monotonic() < deadline, "the write never completed"
    assert completions[0].status == enums.IBV_WC_SUCCESS, completions[0]
    return target.read(len(message), 0).decode()


def attempt(name):
    try:
        context = Context(name=name)
    except PyverbsError:
        return None
    with context:
        return write_in_loopback(context, ipv4_gid_index(name), f"written by {name}")


if __name__ == "__main__":
    keep_only(argument.split(":") for argument in sys.argv[1:])
    names = [nic.name for nic in Path("/sys/class/infiniband").iterdir()]
    print(json.dumps({name: attempt(name) for name in names}))
