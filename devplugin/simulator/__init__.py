"""A small kubelet and API server, behind `demo`, the tests and the benchmarks."""

from devplugin.simulator.apiserver import ApiServer
from devplugin.simulator.client import Advertised, PluginFault
from devplugin.simulator.kubelet import Allocation, Kubelet, Rejected

__all__ = ["Advertised", "Allocation", "ApiServer", "Kubelet", "PluginFault", "Rejected"]
