import json
import re
import subprocess
import sys
import tomllib

import pytest

from pipeline import __version__
from tests.support import ROOT, earshot
from tests.wheel import install, installed, uv  # noqa: F401 (a fixture)

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.fixture(autouse=True)
def away_from_the_checkout(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def run_installed(bin_folder, folder, *arguments):
    where = [bin_folder / "python", "-c", "import earshot; print(earshot.__file__)"]
    assert str(bin_folder.parent) in subprocess.check_output(where, cwd=folder, text=True)
    done = subprocess.run([bin_folder / "earshot", *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.kafka
def test_the_live_demo_runs_from_a_wheel_and_ends_with_a_report(java, installed, tmp_path):  # noqa: F811
    printed = run_installed(installed, tmp_path, "demo", "--live")
    run = tmp_path / "earshot-live-demo" / "run"
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["mode"], summary["counts"]["windows"]) == ("live", 96)
    assert f"{summary['counts']['on_topic']:,}" in printed
    assert (run / "report.html").exists()
    assert "--overwrite" in earshot("demo", "--live", cwd=tmp_path, expect=2).stderr


def test_the_demo_runs_from_a_git_url(tmp_path):
    bin_folder = install(f"git+{ROOT.as_uri()}", tmp_path / "venv")
    assert "synthetic" in run_installed(bin_folder, tmp_path, "demo", "--out", "demo")
    assert list((tmp_path / "demo").rglob("summary.json"))
    assert subprocess.run([bin_folder / "python", "-c", "import pytest"], capture_output=True).returncode == 1


def test_every_extra_resolves_under_the_constraints():
    resolved = uv("pip", "compile", ROOT / "pyproject.toml", "--all-extras", "--constraint", ROOT / "constraints.txt")
    assert "google-cloud-storage==" in resolved


def test_every_hint_installs_from_a_clone_and_names_extras_that_exist():
    """Earshot is on no package index, where its short name is another project's."""
    assert PROJECT["name"] != "earshot"
    listed = subprocess.check_output(["git", "ls-files", "*.py", "*.md", ":!tests"], cwd=ROOT, text=True).split()
    hints = [hint for name in listed for hint in re.findall(r"pip install (.*)", (ROOT / name).read_text())]
    assert not [hint for hint in hints if re.match(r"['\"]?earshot", hint)]
    extras = {extra for hint in hints for named in re.findall(r"\.\[([a-z0-9,]+)]", hint) for extra in named.split(",")}
    assert set() < extras <= set(PROJECT["optional-dependencies"])


def test_the_version_is_printed():
    assert earshot("--version").stdout == f"earshot {__version__}\n"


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
