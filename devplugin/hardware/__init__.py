"""What the node really has, from NVML, sysfs and verbs. The libraries load only in children."""

from devplugin.hardware.child import Patience
from devplugin.hardware.discovery import Roots, discover

__all__ = ["Patience", "Roots", "discover"]
