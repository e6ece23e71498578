"""Beam wrappers of the transforms. The names listed here are public."""

from transforms.beam.blocks import ClassifyPosts, ParsePosts, SumRewards

__all__ = ["ClassifyPosts", "ParsePosts", "SumRewards"]
