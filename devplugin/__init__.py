"""A Kubernetes device plugin that places GPUs and RDMA NICs together.

Only `devplugin.strategy` is a public Python interface; every other module is internal.
"""
