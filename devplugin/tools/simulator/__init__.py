"""A small kubelet and API server, behind `demo`, the tests and the benchmarks."""

from devplugin.tools.simulator.apiserver import ApiServer
from devplugin.tools.simulator.kubelet import AdmittedContainer, Kubelet, Rejected
from devplugin.tools.simulator.registry import Advertised, PluginFault

__all__ = ["AdmittedContainer", "Advertised", "ApiServer", "Kubelet", "PluginFault", "Rejected"]
