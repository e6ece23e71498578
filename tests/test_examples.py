"""The examples in docstrings are run."""

import doctest
import importlib
import re

import pytest

from tests.support import ROOT
from tests.test_surface import MODULES

WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for package in ("earshot", "pipeline", "policy_state", "transforms")
    for path in sorted((ROOT / package).rglob("*.py"))
    if ">>> " in path.read_text()
]


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_examples_give_what_they_show(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, tried = doctest.testmod(importlib.import_module(module), optionflags=doctest.NORMALIZE_WHITESPACE)
    assert (failed, tried > 0) == (0, True)


@pytest.mark.parametrize("package", MODULES)
def test_every_public_name_has_an_example_or_is_in_one(package):
    shown = set()
    for module in map(importlib.import_module, WITH_EXAMPLES):
        for test in doctest.DocTestFinder().find(module):
            shown.update(*(re.findall(r"\w+", f"{test.name} {example.source}") for example in test.examples))
    assert set(importlib.import_module(package).__all__) - shown == set()
