"""Beam wrappers of the transforms. The names listed here are public."""

from transforms.beam.blocks import ClassifyPosts, ParsePosts, SumRewards
from transforms.beam.choosing import ChooseAccounts
from transforms.beam.coding import register_coders

__all__ = ["ChooseAccounts", "ClassifyPosts", "ParsePosts", "SumRewards"]

register_coders()
