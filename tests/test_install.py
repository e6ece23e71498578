import re
import subprocess
import sys
import venv

import pytest

from tests.support import ROOT, earshot
from tests.wheel import installed, pip_install, site_packages  # noqa: F401 (a fixture)


@pytest.fixture(autouse=True)
def away_from_the_checkout(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def assert_demo_runs(bin_folder, folder):
    where = [bin_folder / "python", "-c", "import earshot; print(earshot.__file__)"]
    assert str(bin_folder.parent) in subprocess.check_output(where, cwd=folder, text=True)
    done = subprocess.run([bin_folder / "earshot", "demo", "--out", "demo"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "synthetic" in done.stdout
    assert list((folder / "demo").rglob("summary.json"))


def test_the_demo_runs_from_a_wheel(installed, tmp_path):  # noqa: F811
    assert_demo_runs(installed, tmp_path)


def test_the_demo_runs_from_a_git_url(installed, tmp_path):  # noqa: F811
    environment = tmp_path / "venv"
    venv.create(environment, symlinks=True)
    pip_install(environment, "--no-deps", f"git+{ROOT.as_uri()}")
    # The dependencies are borrowed, to save installing them twice; this environment's own Earshot comes first.
    (site_packages(environment) / "dependencies.pth").write_text(str(site_packages(installed.parent)))
    assert_demo_runs(environment / "bin", tmp_path)


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "pipeline", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"apache_beam", "sklearn", "gensim", "kafka", "matplotlib", "scipy"}


def test_help_groups_the_commands_by_task_with_the_parts_of_up_last():
    groups = earshot("--help").stdout.split("\n\n")
    assert "..." not in "".join(groups[1:])
    assert re.findall(r"^  (\w+)", groups[-1], re.MULTILINE) == ["capture", "run", "archive"]
