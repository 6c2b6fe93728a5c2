"""A third-party binder that misbehaves."""

import os

from devplugin.strategy import Placement


class Unruly:
    def __init__(self, how):
        self.how = how

    def bind(self, request):
        print("this must not reach the pipe")
        if self.how == "raise":
            raise RuntimeError("on purpose")
        if self.how == "exit":
            os._exit(1)
        while self.how == "loop":
            pass
        return Placement(grants={demand.resource: {"nothing": 1} for demand in request.demands})


def install_unruly(folder):
    """Makes `folder` a place on the import path that declares the binder `unruly`."""
    (info := folder / "unruly-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: unruly\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[devplugin.binders]\nunruly = {__name__}:Unruly\n")
    return folder
