import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parents[1]
NOT_FROM_PYPI = {"devplugin", "pyverbs", *sys.stdlib_module_names}  # pyverbs is Debian's


def test_the_declared_dependencies_are_the_imported_ones():
    source = "\n".join(path.read_text() for path in ROOT.glob("devplugin/**/*.py"))
    statements = re.findall(
        r"(?m)^ *(?:from (\w+)[\w.]* import |import (\w+)\S*(?: as \w+)?$)", source
    )
    modules = {"".join(groups) for groups in statements} - NOT_FROM_PYPI
    providers = packages_distributions()
    imported = {providers[module][0].lower().replace("_", "-") for module in modules}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert imported == {re.match(r"[-\w]+", line)[0].lower() for line in project["dependencies"]}
