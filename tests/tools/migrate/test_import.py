import json
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from devplugin.cli import main
from devplugin.config import loads, named
from devplugin.model import InputError
from devplugin.strategy.registry import Strategies
from devplugin.tools.migrate import nvidia, translate

SAMPLES = Path(__file__).parent / "samples"
NVIDIA, MELLANOX, CLUSTER = (
    (SAMPLES / name).read_text() for name in ("nvidia.yaml", "mellanox.json", "cluster.yaml")
)


def imported(*inputs):
    texts = (text if isinstance(text, str) else json.dumps(text) for text in inputs)
    return translate({f"file{n}": text for n, text in enumerate(texts)})


def tree(*inputs):
    return yaml.safe_load(imported(*inputs).yaml)


def pod(*args, name="nvidia-device-plugin", beside=(), **env):
    variables = [{"name": key, "value": value} for key, value in env.items()]
    container = {"command": [name], "args": args, "env": variables}
    return {"kind": "Pod", "spec": {"containers": [container, *beside]}}


def manager(**env):
    return pod(beside=pod(name="config-manager", **env)["spec"]["containers"])


def config_map(**entries):
    return {"kind": "ConfigMap", "data": entries}


def sliced(*resources, **more):
    return {"sharing": {"timeSlicing": {"resources": resources, **more}}}


def rdma(**entry):
    return {"configList": [{"resourceName": "a", "rdmaHcaMax": 2, "devices": ["ib0"], **entry}]}


FOUR = {"name": "gpu", "replicas": 4}


def test_nvidias_file_carries_over_and_leaves_the_nics_alone():
    assert tree(NVIDIA) == {
        "version": 1,
        "gpus": {
            "mig": "mixed",
            "timeSlicing": [
                {"replicas": 4, "rename": True},
                {"resource": "nvidia.com/mig-1g.10gb", "replicas": 2, "rename": True},
            ],
            "handover": {"via": ["envvar", "volume-mounts"], "ids": "index"},
        },
        "nics": {"enabled": False},
    }


def test_mellanoxs_resources_stay_pools_and_leave_the_gpus_alone():
    fabric = {"vendor": ["15b3"], "model": ["1021"], "linkLayer": ["infiniband"]}
    pools = [("rdma/hca_shared", 63, fabric), ("example.com/storage", 8, {"netdev": ["eth2"]})]
    assert tree(MELLANOX) == {
        "version": 1,
        "gpus": {"enabled": False},
        "nics": {
            "include": [],
            "pools": [
                {"resource": name, "mode": "pool", "shares": shares, "include": [selector]}
                for name, shares, selector in pools
            ],
            "umad": True,
            "issm": True,
        },
    }


def test_a_pool_without_slots_does_not_become_the_default_exclusive_one():
    assert tree(rdma(rdmaHcaMax=0))["nics"]["pools"] == []


def test_mellanoxs_cdi_flag_carries_over():
    daemon = pod("--use-cdi", name="/bin/k8s-rdma-shared-dp")
    assert tree(daemon, config_map(c=MELLANOX))["nics"]["via"] == "cdi-annotations"


def test_names_stay_literal_and_ids_stay_text_for_helm():
    text = imported(rdma(devices=None, selectors={"deviceIDs": "1e17", "ifNames": "ib*"})).yaml
    assert ('model: ["1e17"]' in text, 'netdev: ["ib[*]"]' in text) == (True, True)


def test_a_flag_beats_the_environment_which_beats_the_file():
    file = {"flags": {"migStrategy": "mixed", "gdsEnabled": True, "gdrcopyEnabled": True}}
    assert tree(file, pod(MIG_STRATEGY="single", GDS_ENABLED=""))["gpus"] == {
        "mig": "single",
        "handover": {"gdrcopy": True},
    }
    assert "mig" not in tree(file, pod("-mig-strategy", "none", MIG_STRATEGY="single"))["gpus"]


@pytest.mark.parametrize(
    ("given", "handover"),
    [
        (pod("--gds-enabled=false", "--gdrcopy-enabled", GDS_ENABLED="1"), {"gdrcopy": True}),
        (
            pod("--device-list-strategy=cdi-cri", "--device-list-strategy", "envvar"),
            {"via": ["cdi-cri", "envvar"]},
        ),
        (pod("--device-id-strategy=$(WAY)", WAY="index"), {"ids": "index"}),
        ("NVIDIA_DRIVER_ROOT=/a", {"deviceRoot": "/a"}),
        ("NVIDIA_DRIVER_ROOT=/a\nNVIDIA_DEV_ROOT=/b c", {"deviceRoot": "/b c"}),
        ("A=it's\0IMEX_CHANNEL_IDS=0\0", {"imex": True}),
        ("export A=1 GDS_ENABLED='true'  # why\n", {"gds": True}),
        ('declare -x CDI_ANNOTATION_PREFIX="a.io/"', {"cdiAnnotationPrefix": "a.io/"}),
        (config_map(PASS_DEVICE_SPECS="true"), {"deviceSpecs": True}),
        ({"kind": "List", "items": [pod(GDS_ENABLED="t")]}, {"gds": True}),
        ('{\n\t"Flags": {\n\t\t"GDSEnabled": true}}', {"gds": True}),
        ("x: &x {gdsEnabled: true}\nflags: {<<: *x}", {"gds": True}),
    ],
)
def test_each_spelling_reaches_the_handover(given, handover):
    assert tree(given)["gpus"] == {"handover": handover}


def test_xid_lists_carry_over_and_enabling_wins():
    xids = tree("DP_DISABLE_HEALTHCHECKS=79, 48,x\nDP_ENABLE_HEALTHCHECKS=13,48")["health"]["xids"]
    assert xids == {"ignore": [79], "reset": [13, 48]}


def test_named_configs_each_get_the_environment_and_the_nics():
    configs = tree(CLUSTER, MELLANOX)["configs"]
    assert list(configs) == ["default", "sliced", "whole"]
    assert [c["gpus"].get("timeSlicing") for c in configs.values()] == [
        None,
        [{"replicas": 8}],
        None,
    ]
    for config in configs.values():
        assert config["gpus"]["handover"]["deviceSpecs"]
        assert len(config["nics"]["pools"]) == 2
    assert configs["default"]["nics"]["include"] == []


def test_the_default_is_what_a_node_without_a_label_got():
    def default(*inputs):
        return tree(*inputs)["configs"]["default"].get("gpus")

    four, text = {"timeSlicing": [{"replicas": 4}]}, json.dumps(sliced(FOUR))
    assert default(config_map(a=text, b=""), manager(DEFAULT_CONFIG="a")) == four
    assert default(config_map(default=text, b="")) == four
    assert default(config_map(a=text, b="")) is None
    assert default(config_map(a=text), manager(FALLBACK_STRATEGIES="empty")) is None
    assert tree(config_map(a=text))["gpus"] == four


def mps(replicas=4, **more):
    return {"sharing": {"mps": {"resources": [{"name": "gpu", "replicas": replicas}], **more}}}


@pytest.mark.parametrize(
    ("given", "env", "pool"),
    [
        (mps(), "MIG_STRATEGY=single", {}),
        (mps(49), "MIG_STRATEGY=none", {"replicas": 48}),
        ({"sharing": mps(2)["sharing"] | sliced(FOUR)["sharing"]}, "MPS_ROOT=", {"replicas": 2}),
        (mps(renameByDefault=True), "MPS_ROOT=", {"resource": "nvidia.com/gpu.shared"}),
        (mps(failRequestsGreaterThanOne=True), "MPS_ROOT=/run/nvidia/mps", {}),
        (mps(failRequestsGreaterThanOne=False), "MPS_ROOT=", {"refuseMoreThanOne": False}),
        (mps(), "SHARED_DEVICES_ALLOCATION_POLICY=packed", {"policy": "packed"}),
    ],
)
def test_mps_becomes_a_pool(given, env, pool):
    usual = {"resource": "nvidia.com/gpu", "mode": "mps", "replicas": 4}
    assert tree(given, env)["gpus"] == {"pools": [usual | pool]}


def test_the_mps_root_is_carried_over():
    assert tree(mps(), "MPS_ROOT=/var/MPS")["gpus"]["handover"] == {"mpsRoot": "/var/MPS"}


@pytest.mark.parametrize(
    ("given", "note"),
    [
        (mps(), "`mps.daemon`"),
        (mps(49), "cut to 48"),
        (mps() | {"flags": {"migStrategy": "mixed"}}, "sharing.mps: left out"),
        ("MOFED_ENABLED=true", "nics.accompany"),
        ({"imex": {"required": True}}, "imex.required: left out"),
        ("DP_DISABLE_HEALTHCHECKS=XIDS", "cannot be switched off"),
        ("DP_ENABLE_HEALTHCHECKS=all", "`all` is left out"),
        ("NVIDIA_DRIVER_ROOT=/run/d", "`driverRoot: /run/d`"),
        ("DEVICE_DISCOVERY_STRATEGY=tegra", "tegra is not supported"),
        ("DEVICE_LIST_STRATEGY=cdi-cri", "CDI specs"),
        ("CONFIG_FILE=/c.yaml", "that file or ConfigMap was not given"),
        ("MIG_STRATGY=x\nNVIDIA_X=1", "left out: MIG_STRATGY, NVIDIA_X."),
        (pod("--verbose"), "'--verbose' is no flag"),
        (manager(NODE_LABEL="a/b"), "a/b is not read"),
        ({"flags": {"plugin": {"mig": 1}}}, "flags.plugin.mig: an unknown key"),
        (sliced({**FOUR, "rename": "x"}), "resources[0].rename: NVIDIA's plugin ignores it"),
        (sliced(FOUR, renamebydefault=True), "not spelled renameByDefault"),
        (sliced({"name": "mig-1g.5gb", "replicas": 2}), "never offers nvidia.com/mig-1g.5gb"),
        (sliced({"name": "gpu", "replicas": 5000}), "cut to the limit of 256"),
        (NVIDIA + "---\nkind: Role\n---\nkind: Job", "no settings of either plugin: Role, Job"),
        (NVIDIA, "nics.enabled: false"),
        (MELLANOX, "gpus.enabled: false"),
        (MELLANOX, "set the matched interfaces up"),
        (MELLANOX, "remove `nics.umad`"),
        (rdma(selectors={"pciAddresses": ["x"]}), "selectors.pciAddresses: an unknown key"),
    ],
)
def test_what_is_not_carried_over_is_named(given, note):
    assert note in "\n".join(imported(given).notes)


def test_a_value_that_is_elsewhere_is_named_and_a_foreign_one_is_never_shown():
    manifest = pod(TOKEN="hunter2")
    manifest["spec"]["containers"][0]["env"].append({"name": "MIG_STRATEGY", "valueFrom": {}})
    text = imported(manifest).yaml
    assert ("MIG_STRATEGY: its `valueFrom`" in text, "hunter2" in text) == (True, False)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (["version: v2"], "file0: line 1: version: unknown value 'v2'"),
        (["version: 1\nnics: {}"], "holds no settings of either plugin"),
        ([""], "holds no settings of either plugin"),
        ([pod(name="gpu-feature-discovery", MIG_STRATEGY="mixed")], "holds no settings"),
        (["a: 1\n---\n\nflags: {migStrategy: mixd}"], "line 4: flags.migStrategy: unknown value"),
        (["A=1\nMIG_STRATEGY mixed"], "line 2: expected KEY=value"),
        (["NVIDIA_DEV_ROOT=dev"], "line 1: NVIDIA_DEV_ROOT: deviceRoot 'dev' is not an absolute"),
        (["IMEX_CHANNEL_IDS=1"], "only channel 0"),
        (["MIG_STRATEGY=none", "MIG_STRATEGY=mixed"], "file0 gives it another value"),
        ([pod("--mig-strategy")], "needs a value"),
        ([pod(), pod()], "for a second time"),
        ([MELLANOX, rdma()], "import one at a time"),
        ([sliced({"name": "gpu", "replicas": 1})], "2 or more"),
        ([rdma(selectors={"drivers": ["x"]})], "either `selectors` or `devices`"),
        ([rdma(resourcePrefix="nvidia.com", resourceName="gpu")], "both named 'nvidia.com/gpu'"),
        ([config_map(a=NVIDIA), manager(DEFAULT_CONFIG="b")], "unknown config 'b'"),
        ([config_map(a=NVIDIA, default=""), manager(DEFAULT_CONFIG="a")], "rename this one"),
        ([config_map(**{"a": NVIDIA, "A.yaml": NVIDIA})], "also the config 'a'"),
        (["flags: &a [*a]"], "over the limit"),
        (["[" * 99], "nested deeper"),
        (["#" * 300_000], "larger than the limit"),
        ([pod(A="x" * 3000, B="$(A)$(A)")], "expand beyond the limit"),
    ],
)
def test_bad_input_is_refused_with_its_place(inputs, message):
    with pytest.raises(InputError) as refused:
        imported(*inputs)
    assert message in str(refused.value)


def check(text):
    entries = named.in_values(text, "output") or {"": text}
    return {name: loads(entry, "output", Strategies) for name, entry in entries.items()}


def maybe(**keys):
    return st.fixed_dictionaries({}, optional=keys)


def one_of(*values):
    return st.sampled_from(values)


TEXT = st.lists(one_of(*"\n\r\x85\u2028\t\0\x1b #:\"'{a", "strategy: x", "configs:")).map("".join)
RESOURCE = st.fixed_dictionaries(
    {"name": one_of("gpu", "nvidia.com/gpu", "mig-1g.5gb"), "replicas": st.integers(2, 2000)}
)
SHARING = st.fixed_dictionaries(
    {"resources": st.lists(RESOURCE, min_size=1, max_size=3), "renameByDefault": st.booleans()}
)
FILES = st.fixed_dictionaries(
    {
        "flags": maybe(
            migStrategy=one_of("none", "single", "mixed"),
            nvidiaDriverRoot=TEXT.map("/{}".format),
            plugin=maybe(deviceListStrategy=st.lists(one_of("envvar", "cdi-cri"), max_size=3)),
        ),
        "sharing": maybe(timeSlicing=SHARING, mps=SHARING),
    }
).map(json.dumps)
XIDS = st.lists(one_of("all", "13", "48", "0", "-1", ""), max_size=3).map(",".join)
PODS = st.builds(pod, DP_DISABLE_HEALTHCHECKS=XIDS, DP_ENABLE_HEALTHCHECKS=XIDS)
POOLS = st.builds(rdma, rdmaHcaMax=st.integers(0, 20_000), devices=TEXT.map("ib{}".format))


@settings(max_examples=60)
@given(st.lists(FILES, max_size=2), PODS, st.lists(POOLS, max_size=1))
def test_whatever_the_two_plugins_accept_gives_a_config_that_loads(files, manifest, pools):
    for config in check(imported(*files, manifest, *pools).yaml).values():
        assert (config.gpus.enabled, config.nics.enabled) == (True, bool(pools))


@settings(max_examples=40)
@given(TEXT)
def test_text_cannot_leave_its_comment(text):
    hostile = translate({f"file{text}": json.dumps({"flags": {"plugin": {}}, f"key{text}": 1})})
    assert check(hostile.yaml) == check(imported("version: v1").yaml)
    assert all(note.isprintable() for note in hostile.notes)


@pytest.mark.parametrize(
    "names", [["nvidia.yaml", "nvidia.env"], ["cluster.yaml", "mellanox.json"]]
)
def test_the_command_prints_what_config_check_passes_and_its_notes_twice(names, tmp_path):
    result = CliRunner().invoke(main, ["config", "import", *(str(SAMPLES / n) for n in names)])
    comments = [line[4:] for line in result.stdout.splitlines() if line.startswith("#")]
    assert " ".join(comments).split() == result.stderr.replace("Note: ", "").split() != []
    (path := tmp_path / "ours.yaml").write_text(result.stdout)
    assert CliRunner().invoke(main, ["config", "check", str(path)]).exit_code == 0


def test_the_charts_values_are_checked_config_by_config():
    with pytest.raises(InputError, match=r"line 6: gpus\.mig"):
        check("port: 1\nconfigs:\n  a: {version: 1}\n  b:\n    gpus:\n      mig: 2\n")
    assert list(check("configs:\n  a: &a {version: 1}\n  b: *a\n")) == ["a", "b"]


def test_the_manual_lists_every_setting():
    page = (Path(__file__).parents[3] / "docs" / "migration.md").read_text()
    names = [*nvidia.VARIABLES, *(setting.key for setting in nvidia.SETTINGS if setting.key)]
    assert [name for name in names if f"`{name}`" not in page] == []
