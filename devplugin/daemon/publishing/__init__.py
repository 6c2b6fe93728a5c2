"""What the plugin tells the cluster about its node. The kubelet never waits for any of it."""

from devplugin.daemon.publishing.lulls import Lulls
from devplugin.daemon.publishing.wiring import Publish, Publishing

__all__ = ["Lulls", "Publish", "Publishing"]
