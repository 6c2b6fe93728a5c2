"""What the plugin tells the cluster about its node. The kubelet never waits for any of it."""

from devplugin.node.idle_gate import IdleGate
from devplugin.publish.wiring import Publish, Publishing

__all__ = ["IdleGate", "Publish", "Publishing"]
