"""The typed settings, and the reader of their YAML."""

from devplugin.config.reader import Invalid, loads
from devplugin.config.settings import (
    Config,
    Gpus,
    Health,
    Level,
    NicEnv,
    Nics,
    Pipeline,
    Selector,
    Stage,
    XidAction,
    Xids,
)

__all__ = [
    "Config",
    "Gpus",
    "Health",
    "Invalid",
    "Level",
    "NicEnv",
    "Nics",
    "Pipeline",
    "Selector",
    "Stage",
    "XidAction",
    "Xids",
    "loads",
]
