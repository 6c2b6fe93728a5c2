"""A small kubelet and API server, behind `demo`, the tests and the benchmarks."""

from devplugin.tools.simulator.apiserver import ApiServer
from devplugin.tools.simulator.client import Advertised, PluginFault
from devplugin.tools.simulator.kubelet import Allocation, Kubelet, Rejected

__all__ = ["Advertised", "Allocation", "ApiServer", "Kubelet", "PluginFault", "Rejected"]
