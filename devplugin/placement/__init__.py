"""From a container's request to its devices, with the reasons.

The kubelet asks for one resource at a time. Each answer is that resource's part of a plan for the
whole pod. `decide` is the way in.
"""

from devplugin.placement.decide import decide, from_plan, third_party_strategies, warm_up
from devplugin.placement.outcome import Assessor, Outcome
from devplugin.placement.request import Cause, ContainerRequest, Decision, Fallback, NumaHint

__all__ = [
    "Assessor",
    "Cause",
    "ContainerRequest",
    "Decision",
    "Fallback",
    "NumaHint",
    "Outcome",
    "decide",
    "from_plan",
    "third_party_strategies",
    "warm_up",
]
