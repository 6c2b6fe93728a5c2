import re
from pathlib import Path

from devplugin.cli import doctor
from devplugin.tools.doctor.checks import CHECKS

PAGE = (Path(__file__).parents[3] / "docs/reference.md").read_text()


def test_the_page_lists_the_checks_of_the_table():
    section = PAGE.partition("## Doctor checks")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(\w+\.[-\w]+)` \| (.*) \|$", section, re.MULTILINE)
    assert rows == [(check.id, check.looks_for) for check in CHECKS]


def test_the_page_names_every_flag():
    assert [each.opts[0] for each in doctor.command.params if each.opts[0] not in PAGE] == []
