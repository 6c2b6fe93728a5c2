"""The Kubernetes API server. Its client library is loaded only once there is a server to use."""

from devplugin.cluster.api import Api, ApiError
from devplugin.cluster.credentials import connect
from devplugin.cluster.events import Events
from devplugin.cluster.objects import follow_config_map, follow_node
from devplugin.cluster.pods import Pods

__all__ = ["Api", "ApiError", "Events", "Pods", "connect", "follow_config_map", "follow_node"]
