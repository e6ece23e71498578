"""JSON Schemas of the messages on a study's topics. `python -m pipeline.live.schemas FOLDER` writes them."""

import json
import sys
from pathlib import Path
from typing import Any

import msgspec

from pipeline.broker.lease import Holder
from pipeline.live.events import Event
from transforms.windows.orders import Order
from transforms.windows.wire import Control, RecordKey, Result, Seal

_MESSAGES = {
    "posts-key": RecordKey,
    "posts-seal": Seal,
    "posts-order": Order,
    "control": Control,
    "results": Result,
    "leases": Holder,
    "events": Event,
}


def schemas() -> dict[str, dict[str, Any]]:
    """By file name."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {f"{name}.v1.json": dialect | msgspec.json.schema(message) for name, message in _MESSAGES.items()}


if __name__ == "__main__":
    for file_name, schema in schemas().items():
        Path(sys.argv[1], file_name).write_text(json.dumps(schema, indent=2) + "\n")
