"""Says what is wrong with a node and what to do. `sources` gather facts; `checks` judge them."""

from devplugin.doctor.examination import examine
from devplugin.doctor.gathering import Options
from devplugin.doctor.report import Report

__all__ = ["Options", "Report", "examine"]
