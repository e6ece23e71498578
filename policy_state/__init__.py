"""Bandit policies that choose k of a growing set of accounts. The names listed here are public."""

from policy_state.errors import EarshotError
from policy_state.feedback import Choice, Feedback
from policy_state.listener import Listener
from policy_state.policy import Parameters, PerAccount, Policy
from policy_state.registry import policy_names
from policy_state.rules import Rules, Setup

__all__ = [
    "Choice",
    "EarshotError",
    "Feedback",
    "Listener",
    "Parameters",
    "PerAccount",
    "Policy",
    "Rules",
    "Setup",
    "policy_names",
]
