"""A source and a parser from another package: the one in docs/platforms.md, built and installed."""

import ast
import json
import os
import re
import signal
import subprocess
import sys
import tomllib
import uuid
import zipfile
from functools import partial

import pytest

from pipeline.connectors.registry import settings_type
from policy_state.errors import EarshotError
from tests.pipeline.connectors.serving import now
from tests.pipeline.studies import rows_of, running, summary_of, wait_for, windows_archived
from tests.support import ROOT, earshot
from transforms.parse.lists import read_accounts


def wheel_of(project, modules, folder):
    """A build backend would have to be downloaded, and these tests reach only loopback."""
    name, groups = f"{project['name'].replace('-', '_')}-{project['version']}", project["entry-points"]
    about = {
        "METADATA": f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": "".join(
            f"[{group}]\n{key} = {groups[group][key]}\n" for group in groups for key in groups[group]
        ),
        "RECORD": "",
    }
    with zipfile.ZipFile(path := folder / f"{name}-py3-none-any.whl", "w") as wheel:
        for file, text in (modules | {f"{name}.dist-info/{file}": text for file, text in about.items()}).items():
            wheel.writestr(file, text)
    return path


@pytest.mark.kafka
def test_the_manuals_package_can_do_all_that_earshots_own_sources_do(broker, tmp_path, monkeypatch):
    section = (ROOT / "docs" / "platforms.md").read_text().partition("## Adding a source")[2]
    project, code = (re.search(f"```{kind}\n(.*?)```", section, re.DOTALL)[1] for kind in ("toml", "python"))
    site, log = tmp_path / "site", tmp_path / "chirps.jsonl"
    wheel = wheel_of(tomllib.loads(project)["project"], {"chirps.py": code}, tmp_path)
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"]
    subprocess.run([*pip, "install", "--no-index", "--target", site, wheel], check=True)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)

    def chirp():
        with log.open("a") as file:
            for bird, song in (("wren", "a flood"), ("rook", "lunch")):
                print(json.dumps({"chirp": f"{bird}{now()}", "bird": bird, "song": song, "micros": now()}), file=file)

    chirp()
    study = tmp_path / "birds.toml"
    command = partial(earshot, process=True, cwd=tmp_path)  # only a new process finds the package
    command("init", study, "--source", "chirps", "--keywords", "flood", "--k", 1, "--window", "1s")
    text = study.read_text().replace("[kafka]\n", f'[kafka]\nservers = "{broker.servers}"\n')
    study.write_text(f'name = "test-{uuid.uuid4().hex[:8]}"\nout = "run"\n{text}')
    with running("up", study, afresh=True) as process:
        run = tmp_path / "run"
        wait_for(
            lambda: chirp() or process.poll() or (windows_archived(run) and summary_of(run)["total_reward"]),
            "a post in a window that was watched",
        )
        process.send_signal(signal.SIGINT)
        assert process.wait(240) == 0
    assert {(row["author"], row["text"], row["on_topic"]) for row in rows_of(run, "posts")} == {
        ("wren", "a flood", True)
    }
    report = (run / "report.html").read_text()
    assert "from the chirp log" in report
    assert "The log was kept in Wytham." in report
    assert 'href="https://chirps.example/wren"' in report
    assert "chirps" in command("inspect", log).stdout

    command("seeds", "--source", "chirps", "--search", "lunch")
    assert read_accounts(str(tmp_path / "seeds.txt")) == ["rook"]

    gone, *kept = [row["id"] for row in rows_of(run, "posts")]
    log.write_text("".join(line for line in log.read_text().splitlines(True) if gone not in line))
    command("recheck", study, "--older-than", "1s")
    assert sorted(row["id"] for row in rows_of(run, "posts")) == sorted(kept)
    assert [(row["account"], row["name"]) for row in rows_of(run, "profiles")] == [("wren", "The wren")]


def test_only_connectors_and_parsers_know_the_platforms_by_name():
    """Migrations may too, as they speak of the past."""
    names, found = {"bluesky", "x", "feeds", "mastodon"}, []
    exempt = ("pipeline/connectors/", "transforms/parse/", "pipeline/store/upgrade.py")
    packages = ("earshot", "pipeline", "transforms", "policy_state")
    for path in (path for package in packages for path in (ROOT / package).rglob("*.py")):
        if (name := path.relative_to(ROOT).as_posix()).startswith(exempt):
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("pipeline.connectors"):
                words = {*node.module.split("."), *(each.name for each in node.names)}
            elif isinstance(node, ast.Compare | ast.Subscript | ast.MatchValue):
                words = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}
            else:
                continue
            found += [f"{name}:{node.lineno}"] * bool(words & names)
    assert not found


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("no_such_module:Settings", "cannot be loaded: ModuleNotFoundError"),
        ("json:loads", "cannot be loaded: AttributeError.*open_source"),
        ("pipeline.connectors.x:XSettings", 'tag="odd"'),
    ],
)
def test_a_broken_package_is_named_and_harms_no_other_source(target, message, tmp_path, monkeypatch):
    (tmp_path / "odd-1.dist-info").mkdir()
    (tmp_path / "odd-1.dist-info" / "METADATA").write_text("Name: odd\nVersion: 1\n")
    (tmp_path / "odd-1.dist-info" / "entry_points.txt").write_text(f"[earshot.sources]\nodd = {target}\nx = {target}\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(EarshotError, match=f"The source odd .*{message}"):
        settings_type("odd")
    assert settings_type("x").__name__ == "XSettings"
    with pytest.raises(EarshotError, match=r"must be one of: .*odd"):
        settings_type("even")
