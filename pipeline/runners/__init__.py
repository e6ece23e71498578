"""Where a Beam graph runs: in this process, on Flink, or on Dataflow."""

from pipeline.runners.base import Runner, open_runner

__all__ = ["Runner", "open_runner"]
