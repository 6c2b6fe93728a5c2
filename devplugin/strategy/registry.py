"""Turns the names and options in a config into strategies, or says what is wrong with them."""

import dataclasses
import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from devplugin.config import Config, Invalid, Pipeline, Stage
from devplugin.config.reader import KeyPath
from devplugin.model.errors import unknown
from devplugin.strategy import stages
from devplugin.strategy.binders import AffinityBinder, FirstFitBinder, SpreadBinder, TopologyBinder
from devplugin.strategy.pipeline import Binder, Filter, NamedStage, Sorter, Strategy

_STAGES: Mapping[str, Mapping[str, type]] = {
    "filter": {
        "link-layer": stages.OnLinkLayer,
        "min-rate": stages.MinRate,
        "numa-nodes": stages.OnNumaNodes,
        "near-nic": stages.HasNearNic,
        "on-rails": stages.OnRails,
        "room": stages.HasRoom,
    },
    "sorter": {
        "index": stages.ByIndex,
        "fastest": stages.Fastest,
        "least-used": stages.LeastUsed,
        "tightest": stages.Tightest,
    },
    "binder": {
        "topology": TopologyBinder,
        "affinity": AffinityBinder,
        "spread": SpreadBinder,
        "first-fit": FirstFitBinder,
    },
}
_PROTOCOLS: Mapping[str, tuple[type, str]] = {
    "filter": (Filter, "keep"),
    "sorter": (Sorter, "key"),
    "binder": (Binder, "bind"),
}
_BUILT_IN = {
    "topology": Pipeline(binder="topology"),
    "affinity": Pipeline(binder="affinity"),
    "spread": Pipeline(binder="spread"),
    "first-fit": Pipeline(sorters=("index",), binder="first-fit"),
}


class Strategies(Mapping[str, Strategy]):
    """Every strategy that a config makes available, by name in any letter case."""

    def __init__(self, config: Config) -> None:
        self._by_name = {name: compose(name, stages) for name, stages in _BUILT_IN.items()}
        for name, pipeline in config.strategies.items():
            if name in self:
                raise Invalid(("strategies", name), "that name is taken; choose another")
            self._by_name[name.lower()] = compose(name, pipeline)
        uses: dict[KeyPath, str | None] = {
            ("strategy",): config.strategy,
            ("gpus", "strategy"): config.gpus.strategy,
        }
        for number, gpu_pool in enumerate(config.gpus.pools):
            uses["gpus", "pools", number, "strategy"] = gpu_pool.strategy
        for number, nic_pool in enumerate(config.nics.pools):
            uses["nics", "pools", number, "strategy"] = nic_pool.strategy
        for path, used in uses.items():
            if used is not None and used not in self:
                raise Invalid(path, unknown("strategy", used, self))

    def __getitem__(self, name: str) -> Strategy:
        return self._by_name[name.lower()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)


def is_built_in(pipeline: Pipeline) -> bool:
    """Whether every stage of `pipeline` is ours, so that composing it runs no other package."""
    stages = {"filter": pipeline.filters, "sorter": pipeline.sorters, "binder": [pipeline.binder]}
    return all(_name(each) in _STAGES[kind] for kind in stages for each in stages[kind])


def less_third_party_sorters(pipeline: Pipeline) -> Pipeline | None:
    """A built-in pipeline whose placements are just as good, if there is one.

    That holds under the binder `topology`, for which a sorter only breaks ties.
    """
    sorters = tuple(each for each in pipeline.sorters if _name(each) in _STAGES["sorter"])
    ours = msgspec.structs.replace(pipeline, sorters=sorters)
    return ours if is_built_in(ours) and _name(ours.binder) == "topology" else None


def _name(stage: str | Stage) -> str:
    return (stage if isinstance(stage, str) else stage.name).lower()


def compose(name: str, pipeline: Pipeline) -> Strategy:
    """Makes the stages that `pipeline` names. Raises Invalid."""
    path = ("strategies", name)
    return Strategy(
        name=name,
        filters=tuple(
            _stage("filter", s, (*path, "filters", i)) for i, s in enumerate(pipeline.filters)
        ),
        sorters=tuple(
            _stage("sorter", s, (*path, "sorters", i)) for i, s in enumerate(pipeline.sorters)
        ),
        binder=_stage("binder", pipeline.binder, (*path, "binder")),
    )


def _stage(kind: str, reference: str | Stage, path: KeyPath) -> NamedStage[Any]:
    stage = Stage(name=reference) if isinstance(reference, str) else reference
    name = stage.name.lower()
    if built_in := _STAGES[kind].get(name):
        return NamedStage(name=name, stage=_built_in(built_in, stage, path), third_party=False)
    name = stage.name if ":" in name else name
    return NamedStage(name=name, stage=_third_party(kind, stage, path), third_party=True)


def _built_in(factory: type, stage: Stage, path: KeyPath) -> object:
    """Makes one of our own stages from its options."""
    valid = [field.name for field in dataclasses.fields(factory)]
    options = {}
    for key, value in stage.options.items():
        if key.lower() not in valid:
            raise Invalid((*path, "options", key), unknown("option", key, valid))
        options[key.lower()] = value.lower() if isinstance(value, str) else value
    try:
        return msgspec.convert(options, factory, strict=False)
    except msgspec.ValidationError as error:
        raise Invalid(path, f"bad options for {stage.name!r}: {error}") from None


def _third_party(kind: str, stage: Stage, path: KeyPath) -> object:
    """Makes a stage that is named as `module:Class`, or that a package offers as an entry point."""
    is_declared = ":" not in stage.name
    source = _entry_point(kind, stage.name, path) if is_declared else stage.name
    protocol, method = _PROTOCOLS[kind]
    try:
        factory = pkgutil.resolve_name(source)
        # Whoever writes the config must not get to call just any function with its options.
        may_call = is_declared or (isinstance(factory, type) and issubclass(factory, protocol))
        made = factory(**stage.options) if may_call else None
    except (Exception, SystemExit) as error:
        origin = f" from {source}" if is_declared else ""
        raise Invalid(path, f"cannot make {stage.name!r}{origin}: {error!r}") from None
    if not isinstance(made, protocol):
        raise Invalid(path, f"{source} is no {kind}: it is not a class with a method `{method}`")
    return made


def _entry_point(kind: str, name: str, path: KeyPath) -> str:
    """The `module:Class` that an installed package offers under this name."""
    from importlib.metadata import entry_points  # slow to import, and seldom needed

    installed = {entry.name.lower(): entry for entry in entry_points(group=f"devplugin.{kind}s")}
    if (entry := installed.get(name.lower())) is None:
        raise Invalid(path, unknown(kind, name, [*_STAGES[kind], *installed]))
    return f"{entry.module}:{entry.attr or ''}"
