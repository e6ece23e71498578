from pathlib import Path

import pytest

from pipeline.store import files
from pipeline.store.manifest import MANIFEST
from pipeline.store.sweeping import has_rule


@pytest.fixture(autouse=True)
def without_a_rule_of_erasure(monkeypatch):
    """Fail any test in which Earshot writes a file in a run that `pipeline.store.sweeping` does not declare."""
    found, replace = [], files.os.replace

    def checked(source, target, **options):
        path = Path(target)
        run = next((each for each in path.parents[:4] if (each / MANIFEST).exists()), None)
        run = run or next((each.parent for each in path.parents[:3] if each.name in ("connector", "steering")), None)
        # A sheet of answers is named by the user, and is looked for wherever it is.
        if run and path.suffix != ".csv" and not has_rule(name := str(path.relative_to(run))):
            found.append(name)
        replace(source, target, **options)

    monkeypatch.setattr(files.os, "replace", checked)  # by which every file of a run gets its name
    yield found
    assert not found, "say in pipeline/store/sweeping.py how a forgotten account leaves these files"
