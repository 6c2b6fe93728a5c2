import re
from pathlib import Path

import pytest

from devplugin.config import loads
from devplugin.strategy.registry import Strategies
from docs.derive import derived

ROOT = Path(__file__).parents[1]
every_page = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)


@every_page
def test_derived_tables_are_up_to_date(page):
    assert page.read_text() == derived(page.read_text()), "run `make docs`"


@every_page
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_example_configs_load():
    text = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    examples = re.findall(r"```yaml\n(version: 1\n.*?)```", text, re.DOTALL)
    assert [loads(example, "example", Strategies) for example in examples]
