"""What NVIDIA's GPU Operator does to a node, played on the lab's private /run."""

import shutil
import sys
from pathlib import Path

_ROOT = Path("/run/nvidia")
_DRIVER, _VALIDATIONS = _ROOT / "driver", _ROOT / "validations"
TOOLKIT = _ROOT / "toolkit"
CDI = Path("/var/run/cdi")


class GpuOperator:
    def __init__(self, cluster, machine):
        self._cluster, self._machine = cluster, machine
        TOOLKIT.mkdir(parents=True)
        standin = Path(__file__).with_name("nvidia_ctk_standin.py")
        for name in "nvidia-ctk", "nvidia-cdi-hook":
            (TOOLKIT / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" -I "{standin}" "$@"\n')
            (TOOLKIT / name).chmod(0o755)

    def label(self, value):
        labels = {"nvidia.com/gpu.deploy.client": value}
        self._cluster.patch("node", self._cluster.node, {"metadata": {"labels": labels}})

    def install_driver(self, version, nodes=()):
        for folder in _VALIDATIONS, _DRIVER / "dev":
            folder.mkdir(parents=True)
        for node in nodes:
            (_DRIVER / "dev" / node).touch()
        (_DRIVER / "version").write_text(version)
        (_DRIVER / "gpus").write_text("\n".join(gpu.id for gpu in self._machine.gpus))
        roots = f"NVIDIA_DRIVER_ROOT={_DRIVER}\nNVIDIA_DEV_ROOT={_DRIVER}\n"
        (_VALIDATIONS / "driver-ready").write_text(roots)
        (_VALIDATIONS / "toolkit-ready").touch()

    def remove_driver(self):
        shutil.rmtree(_VALIDATIONS)
        shutil.rmtree(_DRIVER)

    def close(self):
        self.label(None)
        shutil.rmtree(_ROOT)
