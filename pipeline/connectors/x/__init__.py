"""X, through the filtered stream of API v2."""

from pipeline.connectors.x.settings import XSettings
from pipeline.connectors.x.source import open_source

__all__ = ["XSettings", "open_source"]
