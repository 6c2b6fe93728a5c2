"""Answers one of the kubelet's questions with its part of a plan for the whole pod."""

from devplugin.planner.decide import decide, runs_third_party_code, warm_up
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
    "runs_third_party_code",
    "warm_up",
]
