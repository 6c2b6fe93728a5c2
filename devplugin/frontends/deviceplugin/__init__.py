"""The kubelet's device plugin protocol, whole.

| Module | Its job |
|---|---|
| `plugin` | The front end: one endpoint for each resource in the node's state |
| `allocator` | The answers to GetPreferredAllocation and Allocate. Start here. |
| `identify`, `attribution` | Which container a call is for, since no call names one |
| `sequence` | When a call is for the same container as the last, and needs no list |
| `service` | The gRPC service, and the encoding of devices and container edits |
| `endpoint`, `folder` | Staying registered through restarts of the kubelet and upgrades of ours |
"""
