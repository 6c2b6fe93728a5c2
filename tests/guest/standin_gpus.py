"""Makes FOLDER/driver: an NVML and a CUDA that show a GPU under each of the guest's switches."""

import sys
from dataclasses import replace
from pathlib import Path

from devplugin.model import Machine
from devplugin.topology.builtin import MACHINES
from tests.support.cuda import StandInCuda
from tests.support.node import StandInNode

if __name__ == "__main__":
    places = zip(MACHINES["hgx-h100"]().gpus, ["0000:43:00.0", "0000:83:00.0"], strict=False)
    machine = Machine.build(replace(gpu, pci_address=at, pci_bridges=()) for gpu, at in places)
    cuda = StandInCuda(StandInNode(Path(sys.argv[1]), machine).library.parent, machine)
    cuda.claim_dma_buf()  # and then exports none, so that the probe must fall back
