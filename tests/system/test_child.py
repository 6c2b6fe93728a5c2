import asyncio
import os
import subprocess
import sys

import pytest

from devplugin.system.child import MAX_MESSAGE_BYTES, Child, ChildGone
from devplugin.system.parent import json_codec
from tests.support.plugin import eventually, in_loop

WITH_PARENT = (
    "from devplugin.system.parent import Parent, json_codec\nparent = Parent(json_codec())"
)


@pytest.fixture
def child_of(tmp_path, monkeypatch):
    def make(*lines):
        (tmp_path / "scripted.py").write_text("\n".join(["import os, signal, sys", *lines]))
        monkeypatch.syspath_prepend(tmp_path)
        return Child("scripted", codec=json_codec())

    return make


@in_loop
async def test_a_child_is_safe_from_ctrl_c_the_working_directory_and_its_own_prints(
    child_of, monkeypatch, tmp_path
):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "msgspec.py").write_text("raise SystemExit('shadowed')")
    monkeypatch.chdir(elsewhere)
    lines = WITH_PARENT, "print('noise', flush=True)", "parent.send(os.getsid(0))"
    async with child_of(*lines) as child:
        assert await child.receive() != os.getsid(0)


@pytest.mark.parametrize("sent", [(MAX_MESSAGE_BYTES + 1).to_bytes(4), b"\0\0\0\1{"])
@in_loop
async def test_a_message_that_is_too_long_or_garbled_ends_the_childs_use(child_of, sent):
    async with child_of(f"os.write(1, {sent})") as child:
        with pytest.raises(ChildGone, match="cannot be read"):
            await child.receive()


@in_loop
async def test_a_timeout_in_the_middle_of_a_message_loses_nothing(child_of, tmp_path):
    begun = tmp_path / "begun"
    header, body = r"os.write(1, b'\0\0\0\2')", "os.write(1, b'42')"
    async with child_of(header, f"os.mkdir('{begun}')", "os.read(0, 1)", body) as child:
        await eventually(begun.exists)
        assert await child.receive(0.02) is None
        child.send("go on")
        assert await child.receive() == 42


@in_loop
async def test_a_child_that_cannot_be_started_says_why(child_of, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "no-python"))
    async with child_of() as child:
        with pytest.raises(ChildGone, match="could not be started: No such file"):
            await child.receive()


@in_loop
async def test_closing_gives_up_on_a_child_that_cannot_be_killed(child_of, monkeypatch):
    async with child_of("signal.pause()") as child:
        with monkeypatch.context() as patch:
            patch.setattr(child, "kill", lambda: None)
            await child.close()
        assert child.alive


@in_loop
async def test_a_close_that_is_cancelled_still_reaps(child_of):
    async with child_of("signal.pause()") as child:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await child.close()
        assert not child.alive


def test_a_child_whose_parent_has_already_gone_does_nothing():
    command = [sys.executable, "-c", f"{WITH_PARENT}\nparent.send(1)", str(os.getppid())]
    assert subprocess.check_output(command) == b""
