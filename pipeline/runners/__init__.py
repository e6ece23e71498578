"""Where a Beam graph runs: in this process, on Flink, or on Dataflow."""

from pipeline.runners.base import Runner
from pipeline.runners.choice import open_runner

__all__ = ["Runner", "open_runner"]
