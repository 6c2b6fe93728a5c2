"""The typed settings, each declared once, and the reader of their YAML."""

from devplugin.config.reader import Invalid, loads
from devplugin.config.settings import (
    Accompany,
    Config,
    GpuHandover,
    GpuMemory,
    Gpus,
    Health,
    Level,
    NicEnv,
    NicPool,
    Nics,
    Pipeline,
    Selector,
    Stage,
    TimeSlicing,
    XidAction,
    Xids,
)

__all__ = [
    "Accompany",
    "Config",
    "GpuHandover",
    "GpuMemory",
    "Gpus",
    "Health",
    "Invalid",
    "Level",
    "NicEnv",
    "NicPool",
    "Nics",
    "Pipeline",
    "Selector",
    "Stage",
    "TimeSlicing",
    "XidAction",
    "Xids",
    "loads",
]
