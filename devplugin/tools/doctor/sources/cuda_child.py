"""Starts CUDA on the given GPUs. It makes no context, so a job that starts meanwhile is unhurt."""

import itertools
import os
from pathlib import Path

from devplugin.hardware.cuda import Cuda, CudaError, NoCuda
from devplugin.hardware.messages import CudaStart
from devplugin.hardware.parent import Parent


def start(driver_root: Path) -> CudaStart:
    try:
        # On a host, the loader's choice is the point: it is how stale libraries get into jobs.
        cuda = Cuda(None if driver_root == Path("/") else driver_root)
    except NoCuda as error:
        return CudaStart(error=str(error))
    try:
        cuda.init()
        devices = cuda.devices()
        pairs = itertools.permutations(devices, 2)
        return CudaStart(
            library=str(cuda.path),
            gpus=tuple(device.id for device in devices),
            no_peer_access=tuple((a.id, b.id) for a, b in pairs if not cuda.can_access_peer(a, b)),
            dma_buf=all(map(cuda.supports_dma_buf, devices)),
        )
    except CudaError as error:
        return CudaStart(library=str(cuda.path), error=str(error), code=error.code)


if __name__ == "__main__":
    parent = Parent()
    root, *gpus = parent.arguments
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    parent.send(start(Path(root)))
