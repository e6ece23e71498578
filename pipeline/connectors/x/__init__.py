"""X, through the filtered stream of API v2."""

from pipeline.connectors.x.settings import Settings
from pipeline.connectors.x.source import open_source

__all__ = ["Settings", "open_source"]
