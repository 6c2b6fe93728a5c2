import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from devplugin.cli import main


def run(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments])


@pytest.mark.parametrize("width", [50, 80])
@pytest.mark.parametrize("group", [[], ["config"]])
def test_help_cuts_no_summary_short(group, width):
    output = CliRunner().invoke(main, [*group, "--help"], terminal_width=width).output
    assert "..." not in output.partition("Commands:")[2]
    assert "Commands:" in output


def test_config_check_passes_a_good_file_and_places_the_fault_in_a_bad_one(tmp_path):
    (path := tmp_path / "config.yaml").write_text("strategy: spread")
    assert run("config", "check", path).exit_code == 0
    path.write_text("\nstrategy: sprad")
    result = run("config", "check", path)
    assert result.exit_code == 2
    assert f"{path}: line 2: strategy: unknown strategy 'sprad'" in result.stderr


def test_config_check_reads_every_config_of_a_folder_or_a_configmap(tmp_path):
    (tmp_path / "a.yaml").write_text("version: 1")
    (tmp_path / "b.yaml").write_text("nics: 3")
    assert "b.yaml: line 1: nics:" in run("config", "check", tmp_path).stderr
    manifest = "kind: ConfigMap\ndata:\n  a.yaml: 'version: 1'\n  b.yaml: |\n    nics: 3\n"
    (tmp_path / "map").write_text(manifest)
    result = run("config", "check", tmp_path / "map")
    assert ("a.yaml: ok" in result.stdout, "b.yaml: line 1: nics:" in result.stderr) == (True, True)


def test_the_schema_describes_the_settings():
    assert (
        "affinityLevels"
        in json.loads(run("config", "schema").output)["$defs"]["Config"]["properties"]
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--topology", "dgx"], "no such built-in machine; valid: hgx-h100"),
        (["--listen", "80"], "is not HOST:PORT"),
    ],
)
def test_bad_flags_exit_2_with_one_message(flags, message):
    result = run("serve", *flags)
    assert (result.exit_code, message in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("program", "unneeded"),
    [
        (
            "devplugin.cli.serve",  # before it registers
            "rich uvicorn prometheus_client urllib3 pynvml pyverbs devplugin.hardware.monitor "
            "devplugin.daemon.reports devplugin.publish.publishing devplugin.topology.hwloc",
        ),
        ("devplugin.hardware.nvml_child", "asyncio click grpc ssl yaml devplugin.config"),
    ],
)
def test_a_program_imports_only_what_it_needs(program, unneeded):
    script = f"import sys, {program}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {*unneeded.split()} & {*modules}
