"""Beam wrappers of the transforms. The names listed here are public."""

from transforms.beam.sorting import register_coders
from transforms.beam.steps import ChooseAccounts, ClassifyPosts, ParsePosts, SumRewards

__all__ = ["ChooseAccounts", "ClassifyPosts", "ParsePosts", "SumRewards"]

register_coders()
