"""Bluesky, through Jetstream."""

from pipeline.connectors.bluesky.settings import Settings
from pipeline.connectors.bluesky.source import open_source

__all__ = ["Settings", "open_source"]
