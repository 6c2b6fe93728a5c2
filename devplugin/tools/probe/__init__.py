"""Measures the data path: each NIC, each NVLink group, GPUDirect, and the rails between hosts."""
