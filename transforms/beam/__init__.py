"""Beam wrappers of the transforms. The names listed here are public."""

from transforms.beam.steps import ChooseAccounts, ClassifyPosts, ParsePosts, SumRewards

__all__ = ["ChooseAccounts", "ClassifyPosts", "ParsePosts", "SumRewards"]
