"""Earshot as a user installs it, away from the checkout; and other programs that tests need."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import Distribution, distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from pipeline.broker import jvm
from tests.support import ROOT, fetched


def program(name, package):
    """A program on the PATH, or else the one in this conda-forge package."""
    return shutil.which(name) or str(fetched(lambda: jvm.programs(name, [package])) / name)


def uv(*arguments):
    done = subprocess.run([sys.executable, "-m", "uv", *arguments, "--quiet"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def install(source, folder):
    """The bin folder of a new environment with Earshot and only the dependencies that it declares.

    Those are linked to the ones that run the tests, which saves installing and compiling them again.
    """
    venv.create(folder, symlinks=True)
    uv("pip", "install", "--python", folder / "bin" / "python", "--no-deps", source)
    packages = folder / sysconfig.get_path("purelib", "venv", {"base": "."})
    (metadata,) = packages.glob("*.dist-info")
    wanted, seen = [(Distribution.at(metadata), "")], set()
    for needing, extra in wanted:
        for each in map(Requirement, needing.requires or []):
            if each.marker is None or each.marker.evaluate({"extra": extra}):
                new = {(each.name, extra) for extra in ("", *each.extras)} - seen
                wanted += [(distribution(name), extra) for name, extra in new]
                seen |= new
    entries = {Path(each.locate_file(file.parts[0])) for each, _ in wanted[1:] for file in each.files}
    for entry in (entry for entry in entries if entry.name not in ("..", "__pycache__")):
        (packages / entry.name).symlink_to(entry)
    return folder / "bin"


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """The bin folder of an environment that holds the wheel."""
    folder = tmp_path_factory.mktemp("installed")
    uv("build", "--wheel", "--out-dir", folder, ROOT)
    return install(*folder.glob("*.whl"), folder / "venv")
