"""`init`, `check` and `steer`."""

import json
import socket
from pathlib import Path

import pytest

from pipeline.cli import TASKS
from pipeline.config.keys import keys_of
from pipeline.config.settings import ReplayOptions
from pipeline.config.study import Study
from pipeline.connectors.registry import load_study
from pipeline.live.checks import check_study
from pipeline.live.preparation import starting_state
from pipeline.store.orders import read_orders
from policy_state.errors import EarshotError
from tests.pipeline.runs import FIRST, Live, command
from tests.pipeline.studies import write_study
from tests.support import ROOT, earshot
from transforms.windows.orders import steering_for

POST = {"id": "1", "author": "a", "text": "climate", "time": "2030-01-01T00:00:00Z"}


@pytest.mark.parametrize("source", ["bluesky", "x", "kafka", "recording"])
def test_init_writes_a_short_study_that_loads(source, tmp_path):
    path = tmp_path / "my study.toml"
    command("init", path, "--source", source, "--keywords", 'sea level, "CO₂"', "--k", 7)
    study = load_study(str(path))
    assert (study.source["type"], study.topic.keywords, study.rules.k) == (source, ["sea level", '"CO₂"'], 7)
    assert (study.rules.reward, study.rules.stay_seconds) == ("count", 6 * 3600)
    assert len(path.read_text().splitlines()) < 24
    with pytest.raises(EarshotError, match="already exists"):
        command("init", path)


def test_init_finds_a_recording_from_the_study_files_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command("init", "studies/one.toml", "--file", "data/posts.csv")
    assert load_study("studies/one.toml").source["files"] == ["../data/posts.csv"]


def test_init_takes_a_description_or_examples_in_place_of_keywords(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(EarshotError, match="no file yes"):
        command("init", "one.toml", "--examples", "yes.csv")
    (tmp_path / "yes.csv").write_text("text,label\nThe weir is under water,yes\n")
    command("init", "studies/one.toml", "--examples", "yes.csv")
    command("init", "two.toml", "--describe", 'Rivers "in spate"', "--source", "feeds")
    one, two = load_study("studies/one.toml"), load_study("two.toml")
    assert (one.topic.keywords, Path(one.topic.examples).resolve()) == ([], tmp_path / "yes.csv")
    assert (two.topic.keywords, two.topic.describe, two.rules.stay_seconds) == ([], 'Rivers "in spate"', 0)


def test_check_names_every_problem_at_once(tmp_path):
    (tmp_path / "taken").write_text("")
    settings = {"name": "no spaces", "model": "absent.npz", "policy": "best", "seeds": "absent.txt", "out": "taken/run"}
    study = write_study(tmp_path, None, {"type": "recording", "files": ["absent.jsonl"]}, **settings)
    done = earshot("check", study, expect=2)
    for cause in (
        "absent.npz",
        "no policy named 'best'",
        "absent.jsonl",
        "absent.txt",
        "taken is not a folder",
        "'no spaces'",
    ):
        assert done.stdout.count(cause) == 1, cause
    assert "6 problems" in done.stderr


@pytest.mark.kafka
def test_check_passes_a_good_study_and_leaves_nothing_behind(broker, tmp_path):
    (tmp_path / "posts.jsonl").write_text(json.dumps(POST) + "\n{broken\n")
    (tmp_path / "seeds.txt").write_text("@A\nb\n")
    for kafka in (broker, None):
        study = write_study(
            tmp_path, kafka, {"type": "recording", "files": "posts.jsonl"}, keywords="climate", seeds="seeds.txt"
        )
        findings = list(check_study(load_study(str(study))))
        assert {finding.part for finding in findings if finding.verdict == "warning"} == {"source", "seeds"}
        assert {finding.verdict for finding in findings} == {"ok", "warning"}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["posts.jsonl", "seeds.txt", "study.toml"]


def test_check_is_not_ready_while_the_metrics_port_is_taken(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        settings = {"keywords": "climate", "metrics_port": taken.getsockname()[1]}
        study = load_study(str(write_study(tmp_path, None, {"type": "external"}, **settings)))
        assert ("run", "problem") in {finding[:2] for finding in check_study(study)}


@pytest.mark.parametrize(
    ("line", "cause"), [('hears = "all"', "only what followed accounts write"), ('discover = "topic"', "hears only")]
)
def test_a_study_cannot_ask_more_of_its_source_than_it_hears(line, cause, tmp_path):
    path = write_study(tmp_path, None, {"type": "x", "daily_posts": 50}, keywords="climate")
    rules = starting_state(load_study(str(path))).rules
    assert (rules.hears, rules.daily_posts) == ("own", 50)
    path.write_text(f"{line}\n{path.read_text()}")
    with pytest.raises(EarshotError, match=cause):
        starting_state(load_study(str(path)))


def test_orders_add_up_and_a_refused_one_changes_nothing(tmp_path):
    live = Live(tmp_path, ["MixedCase"], k=2).window()
    (tmp_path / "more.txt").write_text("@Dave\n")
    said = command(
        "steer", live.study, "--pin", "@Alice, mixedcase", "--seed", "carol", "--seeds", tmp_path / "more.txt"
    )
    assert "within 15 min" in said
    assert "2 of the 2 slots are pinned: MixedCase, alice" in said

    orders = read_orders(live.run.path)
    for flags, cause in [
        (["--pin", "bob", "--seed", "erin"], "would pin 3 accounts, and k is 2"),
        (["--unpin", "bob"], "not pinned"),
        (["--seed", "bob", "--exclude", "bob"], "contradict"),
    ]:
        with pytest.raises(EarshotError, match=cause):
            command("steer", live.path, *flags)
    assert read_orders(live.run.path) == orders

    command("steer", live.path, "--exclude", "alice", "--pin", "bob")
    live.loop.open(FIRST + 2, steering_for(read_orders(live.run.path).values(), FIRST + 2))
    assert live.loop.choice.accounts == ["MixedCase", "bob"]
    assert set(live.loop.listener.accounts.ids) == {"MixedCase", "bob", "carol", "dave"}
    assert "1 of the 2" in command("steer", live.path, "--unpin", "bob")


def test_every_setting_is_in_the_manual():
    manual = (ROOT / "docs" / "settings.md").read_text()
    names = {
        *keys_of(Study),
        *ReplayOptions.__struct_fields__,
        *(path.partition(".")[2] for paths in TASKS.values() for path in paths),
    }
    assert {name for name in names if f"`{name}`" not in manual} == set()
