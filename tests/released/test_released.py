"""What the release, commit 5a7a351, promised its users still holds.

Each scene uses devplugin from outside, and `golden/` has what it showed on the release. Today's
code may add to that, but may not remove or change anything. So when a test fails, mend the code:
`record.py` makes the golden files from the release alone.
"""

import asyncio
import inspect

import pytest

from tests.released import declared, observed
from tests.released.observed import missing
from tests.released.rig import golden

# A scene is one test, so that its processes are started once however the tests are dealt out.
SCENES = (
    declared.flags,
    declared.config_keys,
    declared.exports,
    observed.config_commands,
    observed.topo_and_explain,
    observed.doctor,
    observed.plugin,
    observed.upgrade,
    observed.operator_commands,
    observed.scheduling,
    observed.probe,
)


def play(scene, folder):
    seen = scene(folder) if "folder" in inspect.signature(scene).parameters else scene()
    return asyncio.run(seen) if inspect.iscoroutine(seen) else seen


@pytest.mark.parametrize("scene", SCENES)
def test_nothing_released_is_lost_or_changed(scene, tmp_path):
    if changes := list(missing(golden(scene.__name__), play(scene, tmp_path))):
        pytest.fail("\n".join(changes), pytrace=False)


@pytest.mark.parametrize(
    ("today", "is_kept"),
    [
        ({"a": [{"b": 1, "new": 2}], "facts": {"x", "new"}, "new": 3}, True),
        ({"a": [{"renamed": 1}], "facts": {"x"}}, False),
        ({"a": [{"b": True}], "facts": {"x"}}, False),
        ({"a": [{"b": 1}, {"b": 1}], "facts": {"x"}}, False),
        ({"a": [{"b": 1}], "facts": {"y"}}, False),
    ],
)
def test_only_additions_pass(today, is_kept):
    assert any(missing({"a": [{"b": 1}], "facts": ["x"]}, today)) != is_kept
