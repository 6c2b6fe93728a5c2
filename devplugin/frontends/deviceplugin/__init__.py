"""gRPC with the kubelet: the device plugin that it calls, and its PodResources list."""

from devplugin.frontends.deviceplugin.plugins import Plugins
from devplugin.frontends.deviceplugin.service import CALL_SECONDS, Backend, Refused

__all__ = ["CALL_SECONDS", "Backend", "Plugins", "Refused"]
