"""Answers one of the kubelet's questions with its part of a plan for the whole pod."""

from devplugin.placement.decide import decide, third_party_strategies, warm_up
from devplugin.placement.outcome import Assessor, Outcome
from devplugin.placement.records import Cause, ContainerRequest, Decision, Fallback

__all__ = [
    "Assessor",
    "Cause",
    "ContainerRequest",
    "Decision",
    "Fallback",
    "Outcome",
    "decide",
    "third_party_strategies",
    "warm_up",
]
