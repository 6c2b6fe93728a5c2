import asyncio

from devplugin.system import control
from tests.support.plugin import eventually, in_loop, running


@in_loop
async def test_the_socket_appears_once_the_state_folder_is_mended(tmp_path, caplog):
    async def echo(request):
        return request

    folder = tmp_path / "state"
    folder.touch()
    async with running(control.serve(folder, echo, check_seconds=0.001)):
        await eventually(lambda: caplog.records)
        folder.unlink()
        await eventually((folder / "control.sock").exists)
        assert await asyncio.to_thread(control.ask, folder, b"ping") == b"ping\n"
    assert len(caplog.records) == 1
