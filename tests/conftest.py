from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from devplugin.daemon import admissions, sandbox
from devplugin.strategy.search import budget

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


@pytest.fixture
def corpus():
    """Public files from real machines, which are not part of the project."""
    path = Path(__file__).parents[2] / "shared" / "corpus"
    if not path.is_dir():
        pytest.skip("the corpus of real machines is not beside this checkout")
    return path


@pytest.fixture(autouse=True)
def unhurried(monkeypatch):
    """A busy test machine must not turn into a fallback."""
    monkeypatch.setattr(budget, "SECONDS", 60)
    for deadline in "_LIST_SECONDS", "_FETCH_SECONDS", "_WAITS_END_AFTER_SECONDS":
        monkeypatch.setattr(admissions, deadline, 0.5)
    monkeypatch.setattr("devplugin.scheduler.fleet.NODE_SECONDS", 60)
    monkeypatch.setattr(sandbox, "_DECIDE_SECONDS", 1)
