"""The variables that NVIDIA's plugin gets from its Helm chart, or from the GPU Operator."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from devplugin.tools.migrate import nvidia
from devplugin.tools.migrate.values import Notes, Value


class Chart(NamedTuple):
    """A way to deploy NVIDIA's plugin. Keys are paths with dots, and have spaces between them."""

    name: str
    variables: Mapping[str, str]
    """The key that sets each variable."""
    defaults: Mapping[str, str]
    telling: str
    """Keys that other charts do not have."""
    others: str
    """The keys at its top that set nothing in the plugin."""

    @property
    def top_keys(self) -> set[str]:
        keys = *self.variables.values(), *self.telling.split(), *self.others.split()
        return {key.partition(".")[0] for key in keys}


_MPS_ROOT = {"MPS_ROOT": "/run/nvidia/mps"}
PLUGIN = Chart(
    "the plugin's chart",
    variables={
        "MIG_STRATEGY": "migStrategy",
        "FAIL_ON_INIT_ERROR": "failOnInitError",
        "PASS_DEVICE_SPECS": "compatWithCPUManager",
        "DEVICE_LIST_STRATEGY": "deviceListStrategy",
        "DEVICE_ID_STRATEGY": "deviceIDStrategy",
        "DEVICE_DISCOVERY_STRATEGY": "deviceDiscoveryStrategy",
        "NVIDIA_DRIVER_ROOT": "nvidiaDriverRoot",
        "NVIDIA_DEV_ROOT": "nvidiaDevRoot",
        "GDRCOPY_ENABLED": "gdrcopyEnabled",
        "GDS_ENABLED": "gdsEnabled",
        "MOFED_ENABLED": "mofedEnabled",
        "MPS_ROOT": "mps.root",
        "NVIDIA_CDI_HOOK_PATH": "cdi.nvidiaHookPath",
        "CDI_FEATURE_FLAGS": "cdi.featureFlags",
        "CONFIG_FILE": "config.name",
        "DEFAULT_CONFIG": "config.default",
        "FALLBACK_STRATEGIES": "config.fallbackStrategies",
    },
    defaults=_MPS_ROOT,
    telling="migStrategy compatWithCPUManager deviceListStrategy deviceIDStrategy failOnInitError "
    "deviceDiscoveryStrategy gdrcopyEnabled gdsEnabled mofedEnabled config.map",
    others="affinity allowDefaultNamespace devicePlugin fullnameOverride gfd image nameOverride "
    "imagePullSecrets namespaceOverride nfd nodeSelector podAnnotations podSecurityContext "
    "priorityClassName resources runtimeClassName securityContext selectorLabelsOverride "
    "tolerations updateStrategy",
)
POLICY = Chart(
    "the GPU Operator",
    variables={
        "MIG_STRATEGY": "mig.strategy",
        "GDS_ENABLED": "gds.enabled",
        "MOFED_ENABLED": "gds.enabled",
        "GDRCOPY_ENABLED": "gdrcopy.enabled",
        "MPS_ROOT": "devicePlugin.mps.root",
        "CONFIG_FILE": "devicePlugin.config.name",
        "DEFAULT_CONFIG": "devicePlugin.config.default",
        "NVIDIA_DRIVER_ROOT": "hostPaths.driverInstallDir",
        # These two are not the plugin's; `_by_the_operator` turns them into ones that are.
        "cdi": "cdi.enabled",
        "driver": "driver.enabled",
    },
    defaults=_MPS_ROOT
    | {
        "PASS_DEVICE_SPECS": "true",
        "DEVICE_LIST_STRATEGY": "envvar",
        "DEVICE_ID_STRATEGY": "uuid",
        "FALLBACK_STRATEGIES": "empty",
        "NVIDIA_DRIVER_ROOT": "/run/nvidia/driver",
        "cdi": "true",
        "driver": "true",
    },
    telling="mig.strategy toolkit.enabled migManager.enabled migManager.config devicePlugin.env "
    "devicePlugin.config.name devicePlugin.config.default sandboxWorkloads.enabled",
    others="daemonsets dcgm dcgmExporter gfd nfd node-feature-discovery nodeStatusExporter "
    "operator platform psa validator vfioManager vgpuDeviceManager vgpuManager",
)
# The Operator's chart copies its values into the policy, with one default of its own.
OPERATOR = POLICY._replace(defaults={**POLICY.defaults, "MIG_STRATEGY": "single"})

_GUESSED = (
    "the GPU Operator's defaults are taken to be those of 25.10 and newer, where CDI is on. Older "
    "ones differ, and it settles the driver's folder, GDS and GDRCopy on each node, so import the "
    "running plugin's DaemonSet or environment too."
)


def recognise(values: Value, is_whole: bool) -> Chart | None:
    """The chart that a mapping holds the values of: by a telling key, or else, if the mapping
    `is_whole`, by setting something of that chart's and nothing that the chart lacks.
    """
    for chart in PLUGIN, OPERATOR:
        if any(values.at(key) for key in chart.telling.split()):
            return chart
    for chart in (PLUGIN, OPERATOR) if is_whole else ():
        is_foreign = any(values.others(chart.top_keys).values())
        if not is_foreign and any(values.at(key).data for key in chart.variables.values()):
            return chart
    return None


def variables(found: list[tuple[Chart, Value]], notes: Notes) -> dict[str, Value]:
    """The plugin's variables by name, from all the values of one release."""
    chart, first = next((each for each in found if each[0] is POLICY), found[0])
    given: dict[str, Value] = {}
    for its_chart, values in found:
        if its_chart.name != chart.name:
            raise values.error(f"{chart.name} deploys NVIDIA's plugin too; import one at a time")
        for name, value in _given(chart, values, notes).items():
            given[name] = value.agree(given.get(name))
    defaults = {
        name: Value(text, first.source, path=f"{name} of {chart.name}")
        for name, text in chart.defaults.items()
    }
    if chart is PLUGIN:
        return defaults | given
    notes.add(first.source, _GUESSED)
    return _by_the_operator(defaults | given, [values for _, values in found], notes)


def _given(chart: Chart, values: Value, notes: Notes) -> dict[str, Value]:
    """The variables that these values set. The other keys of the plugin's pod get a note."""
    given = {name: value for name, key in chart.variables.items() if (value := values.at(key)).data}
    if chart is not PLUGIN:
        pod = values["devicePlugin"].others(("enabled", "env", "args", "config", "mps"))
    else:
        pod = values.others(key.partition(".")[0] for key in chart.variables.values())
        if isinstance(values["deviceListStrategy"].data, list) and "DEVICE_LIST_STRATEGY" in given:
            notes.add(given.pop("DEVICE_LIST_STRATEGY"), "a list, which the chart ignores too.")
    if keys := [value.path for value in pod.values() if value.data]:
        effect = "set what you need of them in our chart's values"
        notes.add(values.source, f"not part of the config, so {effect}: {', '.join(keys)}.")
    return given


def _by_the_operator(found: dict[str, Value], specs: list[Value], notes: Notes) -> dict[str, Value]:
    """Adds what the Operator derives from its switches, then the plugin's `env` and `args`."""
    if not found.pop("driver").is_on():
        del found["NVIDIA_DRIVER_ROOT"]
    if (cdi := found.pop("cdi")).is_on():
        found["DEVICE_LIST_STRATEGY"] = replace(cdi, data="cdi-annotations,cdi-cri")
    for name in "GDS_ENABLED", "MOFED_ENABLED", "GDRCOPY_ENABLED":
        if name in found and not found[name].is_on():  # it sets none of them to false
            del found[name]
    entries = [entry for spec in specs for entry in spec.at("devicePlugin.env").items()]
    env: dict[str, Value] = {}
    for entry in entries:
        name = entry["name"].text()
        env[name] = replace(entry["value"], path=name).agree(env.get(name))
    arguments = [argument for spec in specs for argument in spec.at("devicePlugin.args").items()]
    variables = nvidia.from_variables(env, specs[0].source, notes)
    return found | variables | nvidia.from_arguments(arguments, notes)
