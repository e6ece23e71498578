"""Helpers that tests of every package share."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
EARSHOT = [sys.executable, "-m", "pipeline"]


def real_data(name):
    """A file of the public data kept beside the checkout; without it the test is skipped."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the real data set {name} is not beside the checkout")
    return path


def earshot(*arguments, expect=0, **options):
    """Run the command as a user would."""
    done = subprocess.run([*EARSHOT, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == expect, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done
