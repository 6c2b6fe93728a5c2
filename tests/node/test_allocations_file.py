"""`allocations.json`, as two instances share it."""

import json

import pytest

from devplugin.node.allocations import Allocation
from devplugin.node.allocations_file import NOTHING, AllocationsFile, SavedAllocations
from tests.support.plugin import GPU

A, B = (Allocation(GPU, frozenset({gpu})) for gpu in ("GPU0", "GPU1"))


def saved(*records):
    return SavedAllocations(1, frozenset(records))


def on_disk(folder):
    return AllocationsFile(folder, read_only=True).exchange(NOTHING, write=False).allocations


def test_each_instance_sees_what_the_other_begins_and_ends(tmp_path):
    one, other = AllocationsFile(tmp_path, False), AllocationsFile(tmp_path, False)
    one.exchange(saved(A), write=True)
    assert other.exchange(saved(B), write=True) == saved(A, B)
    one.exchange(saved(), write=True)
    assert other.exchange(saved(A, B), write=True) == saved(B)
    assert on_disk(tmp_path) == {B}


@pytest.mark.parametrize(("read_only", "write"), [(True, True), (False, False)])
def test_a_reader_leaves_the_folder_as_it_is_even_if_damaged(read_only, write, tmp_path):
    (tmp_path / "allocations.json").write_text("{")
    assert AllocationsFile(tmp_path, read_only).exchange(saved(A), write) == saved(A)
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [
        ("allocations.json", "{")
    ]


def test_damage_is_set_aside_and_what_the_instance_knows_is_written_again(tmp_path):
    file = AllocationsFile(tmp_path, False)
    file.exchange(saved(A), write=True)
    (tmp_path / "allocations.json").write_text("{")
    file.exchange(saved(A), write=True)
    assert on_disk(tmp_path) == {A}
    assert (tmp_path / "allocations.json.damaged").read_text() == "{"


def test_the_file_is_written_only_when_it_would_change(tmp_path):
    file = AllocationsFile(tmp_path, False)
    file.exchange(saved(A), write=True)
    with (tmp_path / "allocations.json").open("a") as text:
        text.write("\n")
    file.exchange(saved(A), write=True)
    assert (tmp_path / "allocations.json").read_text().endswith("\n")


def test_damage_does_not_bring_back_the_pods_of_the_previous_format(tmp_path):
    grants = [[{"pod": None}, [[GPU, "GPU0"]]]]
    text = json.dumps({"version": 1, "grants": grants, "companions": []})
    (tmp_path / "grants.json").write_text(text)
    assert on_disk(tmp_path) == {A}
    (tmp_path / "allocations.json").write_text("")  # as after a power cut
    file = AllocationsFile(tmp_path, False)
    for write in False, True, True:
        assert not file.exchange(NOTHING, write).allocations
