"""The typed settings, each declared once, and the reader of their YAML."""

from devplugin.config.gpus import GpuHandover, GpuMemory, GpuPool, Gpus, GpuSelector, TimeSlicing
from devplugin.config.nics import Accompany, NicEnv, NicPool, Nics, Selector
from devplugin.config.reader import Invalid, loads
from devplugin.config.settings import Config, Health, Level, Nri, Pipeline, Stage, XidAction, Xids

__all__ = [
    "Accompany",
    "Config",
    "GpuHandover",
    "GpuMemory",
    "GpuPool",
    "GpuSelector",
    "Gpus",
    "Health",
    "Invalid",
    "Level",
    "NicEnv",
    "NicPool",
    "Nics",
    "Nri",
    "Pipeline",
    "Selector",
    "Stage",
    "TimeSlicing",
    "XidAction",
    "Xids",
    "loads",
]
