"""gRPC with the kubelet: the device plugin that it calls, and its PodResources list."""

from devplugin.kubelet.plugins import Plugins
from devplugin.kubelet.podresources import PodResources, Unavailable
from devplugin.kubelet.service import CALL_SECONDS, Backend, Refused

__all__ = ["CALL_SECONDS", "Backend", "Plugins", "PodResources", "Refused", "Unavailable"]
