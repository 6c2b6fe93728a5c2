"""A request to release NVML, as the instances on a node follow it."""

from unittest.mock import AsyncMock, Mock

from devplugin.node.nvml_release import NvmlRelease
from tests.support.plugin import in_loop


def instance(folder, boot_id="boot"):
    monitor = Mock(release=AsyncMock())
    return NvmlRelease(monitor, folder, boot_id, tick_seconds=1), monitor


@in_loop
async def test_a_request_is_logged_once_and_ends_with_its_file_or_its_boot(tmp_path, caplog):
    release, monitor = instance(tmp_path)
    await release.release(600)
    await release.follow()
    assert caplog.text.count("NVML is released") == 1
    assert not monitor.resume.called

    rebooted, its_monitor = instance(tmp_path, "next boot")
    await rebooted.follow()
    rebooted.close()
    assert not its_monitor.release.called

    (tmp_path / "release.json").unlink()
    await release.follow()
    release.close()
    assert monitor.resume.called


@in_loop
async def test_a_request_that_cannot_be_saved_holds_for_this_instance(tmp_path):
    (tmp_path / "state").touch()
    release, monitor = instance(tmp_path / "state")
    await release.release(600)
    await release.follow()
    assert (monitor.release.called, monitor.resume.called) == (True, False)
