"""What a GPU's product name tells, and NVML does not."""

import re

CONSUMER = re.compile(r"GeForce|TITAN")
"""They have no GPUDirect RDMA."""

ON_GRACE = re.compile(r"\bG[HB]\d")
"""Their data goes over NVLink-C2C, not their PCIe link."""

ON_A_BOARD = re.compile(r"SXM|HBM3$|\b(H20|H200|H800|G?B[23]00)$")
"""They always have NVLink. From Hopper on, their names do not say SXM."""
