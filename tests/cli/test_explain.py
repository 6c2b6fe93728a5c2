import json

import pytest

from tests.cli.test_commands import run

ASK = "explain", "--topology=pcie-bridged", "--gpus=2", "--nics=1"


def test_says_what_each_stage_did_what_won_and_what_the_runner_up_lost_on(tmp_path):
    stages = "{filters: {name: numa-nodes, options: {nodes: [0]}}}"
    (config := tmp_path / "config").write_text(f"strategy: s\nstrategies: {{s: {stages}}}")
    output = " ".join(run(*ASK, "--config", config, "--busy", "gpu0,mlx5_0").output.split())
    assert "free GPU1 GPU2 GPU3 GPU4 GPU5 GPU6 GPU7 numa-nodes GPU1 GPU2 GPU3 granted" in output
    assert "Got: GPU1 GPU3 mlx5_1, by s, the best that was free" in output
    assert "mlx5_2; it lost on GPUDirect pairs, with 0 against 1" in output


def test_the_json_compares_with_an_idle_node():
    record = json.loads(run(*ASK, "--busy=GPU0,GPU1,GPU4,GPU5", "-o", "json").output)
    assert record["shortfall"][0] == "NVLink pairs: 0, against 1"


def test_draws_the_placement():
    assert run(*ASK, "-o", "svg").output.startswith("<svg")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--busy=GPU9"], "unknown device 'GPU9'"),
        (["--gpus=9"], "9 of nvidia.com/gpu wanted, but only 8 free"),
        (["--gpus=0", "--nics=0"], "nothing is asked for"),
        (["--limit=a/b=1"], "offers no 'a/b'"),
        (["--limit=rdma/hca"], "is not RESOURCE=N"),
        (["--strategy=x"], "unknown strategy 'x'"),
    ],
)
def test_refuses_what_cannot_be_asked(flags, message):
    result = run(*ASK, *flags)
    assert (result.exit_code, message in result.stderr) == (2, True)
