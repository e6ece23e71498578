"""Earshot as a user installs it: from a wheel, with only its declared dependencies, away from the checkout."""

import subprocess
import sys
import sysconfig
import venv

import pytest
from filelock import FileLock

from tests.support import ROOT


def pip_install(environment, *arguments):
    command = [sys.executable, "-m", "pip", "--python", environment / "bin" / "python", "install", "--quiet"]
    subprocess.run([*command, "--constraint", ROOT / "constraints.txt", *arguments], check=True)


def site_packages(environment):
    return environment / sysconfig.get_path("purelib", "venv", {"base": "."})


@pytest.fixture(scope="session")
def installed(tmp_path_factory, worker_id):
    """The bin folder of a new environment that holds the wheel. Parallel test processes share one."""
    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / "installed"
    folder.mkdir(exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "venv" / "bin" / "earshot").exists():
            build = [sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT]
            subprocess.run(build, check=True, capture_output=True)
            venv.create(folder / "venv", symlinks=True)
            pip_install(folder / "venv", "--no-compile", *folder.glob("*.whl"))
    return folder / "venv" / "bin"
