import re
from pathlib import Path

import pytest

from devplugin.config import loads
from devplugin.strategy.registry import Strategies
from docs.derive import derived

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@every_page
def test_derived_tables_are_up_to_date(page):
    assert page.read_text() == derived(page.read_text()), "run `make docs`"


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@every_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


@every_page
def test_the_source_files_that_are_named_exist(page):
    named = re.findall(r"`((?:devplugin|tests)/[\w/]+(?:\.py|/))`", page.read_text())
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_example_configs_load():
    text = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    examples = re.findall(r"```yaml\n(version: 1\n.*?)```", text, re.DOTALL)
    assert [loads(example, "example", Strategies) for example in examples]
