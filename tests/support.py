"""Helpers that tests of every package share."""

import io
import logging
import os
import subprocess
import sys
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

from policy_state.errors import EarshotError
from tests.forking import Fork

ROOT = Path(__file__).resolve().parent.parent
EARSHOT = [sys.executable, "-m", "pipeline"]
LIVE_COMMANDS = ("up", "capture", "run", "archive", "tail")  # these take over the signals


def real_data(name):
    """A file of the public data kept beside the checkout; without it the test is skipped."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the real data set {name} is not beside the checkout")
    return path


def fetched(fetch):
    """What a function fetches into Earshot's cache. With no network the test is skipped, or in CI fails."""
    try:
        return fetch()
    except EarshotError as error:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(error))


def earshot(*arguments, expect=0, cwd=".", process=False, **options):
    """Run a command as a user would type it.

    To save seconds of imports it runs in this process or, if it is a live one, in a fork. With `process`, or options
    for `subprocess.run`, it is started afresh.
    """
    words = [*map(str, arguments)]
    if process or options:
        done = subprocess.run([*EARSHOT, *words], capture_output=True, text=True, cwd=cwd, **options)
    elif words[0] in LIVE_COMMANDS or "--live" in words:
        with Fork([*EARSHOT, *words], cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as fork:
            done = subprocess.CompletedProcess(words, fork.wait(), *fork.communicate())
    else:
        done = _in_this_process(words, cwd)
    assert done.returncode == expect, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def _in_this_process(words, cwd):
    from pipeline.cli import LOG_LEVELS, run_command

    out, err = io.StringIO(), io.StringIO()
    with chdir(cwd), redirect_stdout(out), redirect_stderr(err), ExitStack() as undo:
        logging.root.addHandler(handler := logging.StreamHandler(err))
        undo.callback(logging.root.removeHandler, handler)
        for name, level in LOG_LEVELS.items():
            undo.callback(logging.getLogger(name).setLevel, logging.getLogger(name).level)
            logging.getLogger(name).setLevel(level)
        with pytest.raises(SystemExit) as ended:
            run_command(words)
    return subprocess.CompletedProcess(words, ended.value.code or 0, out.getvalue(), err.getvalue())
