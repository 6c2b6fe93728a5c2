import json

import pytest

from tests.cli.test_commands import run
from tests.support.daemon import bench
from tests.support.plugin import in_loop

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


def explained(*flags):
    return json.loads(run("explain", *flags, "-o", "json").output)


def test_a_data_direct_nic_goes_with_the_gpu_of_its_dma_function():
    record = explained("--topology=gb300", "--gpus=1", "--nics=1")
    assert record["devices"] == {"nvidia.com/gpu": ["GPU0"], "rdma/hca": ["mlx5_1"]}


def test_one_nic_off_its_switch_is_a_shortfall_and_a_lost_pair_is_told_once():
    record = explained("--topology=aws-p5", "--gpus=8", "--nics=31", "--busy=rdmap4s0")
    assert record["shortfall"] == []
    others = ",".join(f"GPU{n}" for n in range(1, 8))
    record = explained("--topology=aws-p5", "--gpus=1", "--nics=4", f"--busy=rdmap4s0,{others}")
    assert record["shortfall"] == ["NICs on a GPU's switch: 3, against 4"]
    record = explained("--topology=hgx-h100", "--gpus=1", "--nics=1", f"--busy=mlx5_0,{others}")
    assert record["shortfall"] == ["GPUDirect pairs: 0, against 1"]


def test_a_second_nic_is_the_near_one_and_not_the_next_in_order(tmp_path):
    (path := tmp_path / "topo.txt").write_text("""
        GPU0 GPU1 ib0 ib1 ib2 CPU Affinity
        GPU0 X NV4 PXB SYS PXB 0-3
        GPU1 NV4 X SYS PXB SYS 4-7""")
    record = explained("--topology", path, "--gpus=1", "--nics=2")
    assert record["devices"] == {"nvidia.com/gpu": ["GPU0"], "rdma/hca": ["ib0", "ib2"]}


def test_every_nic_is_near_on_real_machines_with_several_for_each_gpu(corpus):
    p5, oci = corpus / "smi/aws-p5-32efa.txt", corpus / "nccl/oci-h100-k8s.xml"
    record = explained("--topology", p5, "--gpus=1", "--nics=4", "--busy=GPU0")
    assert record["devices"]["rdma/hca"] == [f"rdmap{n}s0" for n in range(96, 100)]
    assert explained("--topology", oci, "--gpus=4", "--nics=8")["quality"]["near_nics"] == 8


@in_loop
async def test_beside_a_running_plugin_its_holders_cordons_and_config_count():
    async def ask(*flags):
        return await n.command("explain", "--topology=hgx-h100", "--gpus=1", *flags)

    async with bench(config={"strategy": "first-fit"}) as n:
        assert "Assuming an idle node" in await ask()
        n.cordon("GPU2", "")
        async with n.process("--topology=hgx-h100"):
            await n.offered()
            await n.admit(gpus=2)
            await n.event("DeviceUnhealthy", "simulated")
            record = json.loads(await ask("-o", "json"))
            assert (record["devices"], record["live"]) == ({"nvidia.com/gpu": ["GPU3"]}, True)
            assert record["strategy"] == "first-fit"
            assert "6 of nvidia.com/gpu wanted, but only 5 free" in await ask("--gpus=6")
            (sliced := n.root / "sliced.yaml").write_text("gpus: {timeSlicing: {replicas: 2}}")
            assert "only 10 free" in await ask("--gpus=11", f"--config={sliced}")
            for other in "--idle", "--topology=gb200":
                text = await ask(other)
                assert "Assuming an idle node" in text and "Got: GPU0," in text
