"""A stand-in for `nvidia-ctk cdi generate`, with those of its flags that the chart uses.

The driver root has `gpus`, with an ID on each line, and `version`. Each device of a spec mounts the
latter at /cdi/<class>/<name>, and sets DRIVER to what it held when the spec was made.
"""

import argparse
import json
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("group", choices=["cdi"])
parser.add_argument("command", choices=["generate"])
parser.add_argument("--vendor", default="nvidia.com")
parser.add_argument("--class", dest="kind", default="gpu")
parser.add_argument("--mode", choices=["nvml", "gds", "gdrcopy", "imex", "mofed"], default="nvml")
parser.add_argument("--device-name-strategy", choices=["uuid", "index"], action="append")
parser.add_argument("--format", choices=["json"], required=True)
for name in "--driver-root", "--dev-root", "--nvidia-cdi-hook-path", "--output":
    parser.add_argument(name, type=Path, required=True)
flags = parser.parse_args()

names = ["0" if flags.mode == "imex" else "all"]
if flags.mode == "nvml":
    ids = (flags.driver_root / "gpus").read_text().split()
    by_strategy = {"uuid": ids, "index": map(str, range(len(ids)))}
    names = [name for strategy in flags.device_name_strategy for name in by_strategy[strategy]]

version = flags.driver_root / "version"
mount = {"hostPath": str(version), "options": ["ro", "bind"]}
devices = [
    {"name": n, "containerEdits": {"mounts": [mount | {"containerPath": f"/cdi/{flags.kind}/{n}"}]}}
    for n in names
]
spec = {
    "cdiVersion": "0.5.0",
    "kind": f"{flags.vendor}/{flags.kind}",
    "devices": devices,
    "containerEdits": {"env": [f"DRIVER={version.read_text()}"]},
}
draft = flags.output.with_suffix(".tmp")
draft.write_text(json.dumps(spec))
draft.replace(flags.output)
