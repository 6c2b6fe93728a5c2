"""Clients of the API server, and in `podresources` of the kubelet."""

from devplugin.kube.api import Api, ApiError
from devplugin.kube.credentials import connect, connect_as_user
from devplugin.kube.events import Events
from devplugin.kube.objects import follow_config_map, follow_node
from devplugin.kube.pods import Pods

__all__ = [
    "Api",
    "ApiError",
    "Events",
    "Pods",
    "connect",
    "connect_as_user",
    "follow_config_map",
    "follow_node",
]
