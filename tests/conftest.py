from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from devplugin.strategy.search.problem import search_limits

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
def unhurried():
    """A busy test machine must not turn into a fallback."""
    with search_limits(seconds=60):
        yield
