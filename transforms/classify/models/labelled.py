"""Moved to pipeline.experiments.labelled."""

from pipeline.experiments.labelled import split_examples

__all__ = ["split_examples"]
