"""What a plugin tells the scheduler of its node, in one annotation on the Node."""

from devplugin.publish.report.format import ANNOTATION
from devplugin.publish.report.reading import Reading, Shape, Units, read
from devplugin.publish.report.writing import write

__all__ = ["ANNOTATION", "Reading", "Shape", "Units", "read", "write"]
