"""Says what is wrong with a node and what to do. `sources` gather facts; `checks` judge them."""

from devplugin.tools.doctor.examination import examine
from devplugin.tools.doctor.gathering import Options
from devplugin.tools.doctor.report import Report

__all__ = ["Options", "Report", "examine"]
