"""Bluesky, through Jetstream."""

from pipeline.connectors.bluesky.settings import BlueskySettings
from pipeline.connectors.bluesky.source import open_source

__all__ = ["BlueskySettings", "open_source"]
