"""The process that runs third-party stages. It takes a config, and then decides each request."""

from typing import Any

from devplugin.placement import decide
from devplugin.strategy.registry import Strategies
from devplugin.system.parent import PICKLE, Parent


def _main() -> None:
    parent = Parent(PICKLE)
    messages = parent.requests()
    strategies = Strategies(next(messages))
    parent.send("ready")
    resources: Any = None
    for request, new_resources in messages:
        resources = new_resources or resources
        parent.send(decide(request, resources, strategies))


if __name__ == "__main__":
    _main()
