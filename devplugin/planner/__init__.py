"""Answers one of the kubelet's questions with its part of a plan for the whole pod."""

from devplugin.planner.decide import decide, third_party_strategies, warm_up
from devplugin.planner.outcome import Assessor, Outcome
from devplugin.planner.records import Cause, Decision, Fallback, Question

__all__ = [
    "Assessor",
    "Cause",
    "Decision",
    "Fallback",
    "Outcome",
    "Question",
    "decide",
    "third_party_strategies",
    "warm_up",
]
