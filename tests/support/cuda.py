"""Adds a stand-in libcuda to a StandInNode. GPUs go by their IDs, which must be `GPU-<uuid>`."""

import functools
import itertools
import subprocess
import tempfile
from pathlib import Path

from devplugin.hardware.cuda import LIBRARY

GBPS_PER_NVLINK, PCIE_GBPS = 165, 200


@functools.cache
def _compiled():
    source = Path(__file__).with_name("cuda_standin.c")
    with tempfile.NamedTemporaryFile() as library:
        flags = ["-shared", "-fPIC", "-Wall", f"-Wl,-soname,{LIBRARY}"]
        subprocess.run(["cc", *flags, "-o", library.name, source, "-ldl"], check=True)
        return Path(library.name).read_bytes()


class StandInCuda:
    """`folder` is where NVML is (`node.library.parent`), or one for `LD_LIBRARY_PATH`."""

    def __init__(self, folder, machine, version=12080):
        folder.mkdir(parents=True, exist_ok=True)
        self.library = folder / LIBRARY
        self.library.write_bytes(_compiled())
        self._contexts = folder / f"{LIBRARY}.contexts"
        self._contexts.touch()
        self._state = {"driver.cuda.version": version}
        # In reverse, since nothing may rely on CUDA's order being NVML's.
        self._state |= {f"gpu.{n}.id": gpu.id for n, gpu in enumerate(reversed(machine.gpus))}
        self._set(
            {
                f"gbps.{a.id}.{b.id}": machine.nvlinks(a.id, b.id) * GBPS_PER_NVLINK or PCIE_GBPS
                for a, b in itertools.permutations(machine.gpus, 2)
            }
        )

    def fail(self, call, how, gpu="any"):
        """`how` is an error's number, HANG or CRASH: `fail("cuInit", 802)`."""
        self._set({f"fault.{call}.{gpu}": how})

    def deny_peer_access(self, a, b):
        self._set({f"denied.{a}.{b}": 1, f"denied.{b}.{a}": 1})

    def copy_at(self, source, target, gbps):
        self._set({f"gbps.{source}.{target}": gbps})

    def lose_copies(self, source, target):
        self._set({f"lossy.{source}.{target}": 1})

    def claim_dma_buf(self):
        """The attribute says yes. An export still fails, as only a kernel driver can make one."""
        self._set({"driver.dma_buf.supported": 1})

    @property
    def contexts(self):
        """The GPUs on which any process has made a context."""
        return set(self._contexts.read_text().split())

    def _set(self, values):
        self._state |= values
        text = "".join(f"{key} {value}\n" for key, value in self._state.items())
        self.library.with_name(f"{LIBRARY}.state").write_text(text)
