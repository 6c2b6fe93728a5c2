"""Measures the data path: each NIC, each NVLink pair, GPUDirect, and the rails between hosts.

Start at `run`. It measures within the host (`local`) and between hosts (`matrix`), through a child
process that alone touches the hardware (`meter`).
"""
