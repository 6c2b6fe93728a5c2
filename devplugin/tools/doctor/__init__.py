"""Says what is wrong with a node, and what to do about it.

`examination` gathers the `facts` from `host` and `kubernetes`; the pure `checks` turn them into a
`report`.
"""

from devplugin.tools.doctor.examination import DoctorOptions, examine
from devplugin.tools.doctor.report import DoctorReport

__all__ = ["DoctorOptions", "DoctorReport", "examine"]
