"""What the node really has, from NVML, sysfs and verbs. The libraries load only in children."""

from devplugin.hardware.driver import gpus_on_bus
from devplugin.hardware.monitor import Monitor, discover
from devplugin.hardware.settings import HardwareTimeouts, Roots

__all__ = ["HardwareTimeouts", "Monitor", "Roots", "discover", "gpus_on_bus"]
