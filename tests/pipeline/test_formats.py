"""What is stored and sent keeps its published form."""

import json

from pipeline.live.schemas import schemas
from tests.support import ROOT


def test_the_published_schemas_are_those_in_use():
    published = {path.name: json.loads(path.read_text()) for path in (ROOT / "docs" / "schemas").iterdir()}
    assert published == json.loads(json.dumps(schemas()))
