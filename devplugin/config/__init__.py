"""The typed settings, and the reader of their YAML."""

from devplugin.config.reader import Invalid, loads
from devplugin.config.settings import (
    Config,
    Gpus,
    Level,
    NicEnv,
    Nics,
    Pipeline,
    Selector,
    Stage,
)

__all__ = [
    "Config",
    "Gpus",
    "Invalid",
    "Level",
    "NicEnv",
    "Nics",
    "Pipeline",
    "Selector",
    "Stage",
    "loads",
]
