"""An export in Parquet is a run: a co-author can do with it whatever only reads, and learns nothing withheld."""

import json
import re
import shutil
import subprocess
import sys

import pandas as pd
import pytest

import earshot
from pipeline.results.pseudonyms import KEY_VARIABLE, Pseudonyms
from pipeline.store.orders import digests_of
from policy_state.errors import EarshotError
from tests.pipeline.results.test_wishes import HERON, QUOTED, SHY, STRANGER, bluesky_run, uri
from tests.pipeline.runs import Live, Page, command, files_holding, post, profile, watch
from tests.pipeline.studies import replay
from tests.support import ROOT
from transforms.posts import NOT_IN_PUBLIC

KEY, GONE = "a key that is long enough", "did:plc:shrew"


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    made = bluesky_run(tmp_path_factory.mktemp("handover"))
    posts = [
        post(uri(HERON), HERON, "aloud, to @vole.example.org", raw="{}"),
        post(uri(HERON, 2), HERON, "see", quoted=uri(STRANGER), attached="in passing", attached_from=[uri(STRANGER)]),
        post(uri(STRANGER), STRANGER, "in passing", why="matched"),
        post(uri(SHY), SHY, "whispered"),
        post(uri(QUOTED), QUOTED, "muttered", why="matched"),
        post(uri(GONE), GONE, "regretted"),
    ]
    profiles = [
        profile(HERON, "heron.example.org", name="Heron Watch"),
        profile(STRANGER, "newt.example.org"),
        profile(SHY, "vole.example.org", labels=[NOT_IN_PUBLIC]),
    ]
    made.window(posts, [watch(HERON, 0.2, messages=2, on_topic=2), watch(SHY, 0.1, on_topic=1)], profiles=profiles)
    command("steer", made.path, "--pin", f"{HERON},{SHY}")
    command("forget", made.path, GONE)
    return made.window([], [watch(HERON, reason="pinned")])


def export(live, folder, *flags):
    command("export", live.path, "--format", "parquet", "--out", folder, *flags)
    return folder


def test_every_reading_command_takes_it_for_a_run(live, tmp_path):
    copy = export(live, tmp_path / "first").rename(tmp_path / "moved")
    for arguments in (["sources", "--all", "--json"], ["why", "heron.example.org"]):
        assert command(arguments[0], copy, *arguments[1:]) == command(arguments[0], live.path, *arguments[1:])
    assert "finished. This is an export" in command("status", copy, "--following")
    assert "@heron.example.org: aloud" in command("tail", copy)
    assert "are whole" in command("verify", copy)
    assert len(earshot.open(copy).posts) == len(pd.read_parquet(copy / "posts")) == 3
    assert earshot.open(copy).sources["handle"].tolist() == ["heron.example.org"]
    for run in (live.path, copy):
        command("export", run, "--out", tmp_path / f"{run.name}.jsonl")
    assert (tmp_path / "moved.jsonl").read_text() == (tmp_path / "run.jsonl").read_text()

    ours, theirs = (Page(run).text.partition("Methods We")[2].partition(" Source ")[0] for run in (live.path, copy))
    assert "we pinned 2 accounts" in ours
    assert theirs.startswith(f"{ours} The data that we share leave out 1 account asking not to be shown")
    with pytest.raises(EarshotError, match="only a live study"):
        command("steer", copy, "--pin", HERON)


def test_it_holds_nothing_withheld_or_forgotten_and_no_address(live, tmp_path):
    copy = export(live, tmp_path / "copy")
    secrets = [
        "vole",
        "whispered",
        "coot",
        "muttered",
        "shrew",
        *digests_of([GONE]),
        "127.0.0.1",
        str(live.path.parent),
    ]
    assert {text: files_holding(copy, text.lower()) for text in secrets} == {text: [] for text in secrets}
    whole = export(live, tmp_path / "whole", "--include-withheld")
    assert files_holding(whole / "posts", "whispered")
    assert not re.findall("vole|whispered|muttered", Page(whole).source + command("sources", whole, "--all"))


def test_under_pseudonyms_it_is_still_a_run(live, tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    copy, heron = export(live, tmp_path / "copy", "--pseudonyms"), Pseudonyms(KEY.encode(), set()).account(HERON)
    assert not [path for name in ("heron", "newt", "vole", "did:plc") for path in files_holding(copy, name)]
    assert json.loads(command("sources", copy, "--json"))[0]["account"] == heron
    assert "It was pinned" in command("why", copy, heron)
    assert heron in Page(copy).text


def test_forgetting_reaches_every_file_of_it(live, tmp_path):
    copy = export(live, tmp_path / "copy")
    command("forget", copy, "newt.example.org")
    assert files_holding(copy, "in passing") == []
    command("forget", copy, HERON)
    assert files_holding(copy, "heron") == []
    assert "We have since removed 3 more posts." in Page(copy).text
    assert "are whole" in command("verify", copy)


def test_it_replaces_only_an_earlier_export(live, tmp_path):
    copy, other = export(live, tmp_path / "copy"), shutil.copytree(live.path, tmp_path / "other")
    (copy / "mine.R").write_text("mine")
    with pytest.raises(EarshotError, match="--overwrite"):
        export(live, copy)
    with pytest.raises(EarshotError, match="no earlier export"):
        export(live, other, "--overwrite")
    assert (export(live, copy, "--overwrite") / "mine.R").exists()
    assert "are whole" in command("verify", copy)


def test_a_killed_export_is_no_run_and_the_next_clears_it(live, tmp_path):
    script = (
        "import os; from pipeline.cli import main; from pipeline.results import export;"
        "export.note_for = lambda *_: os.kill(os.getpid(), 9); main()"
    )
    flags = ["--format", "parquet", "--out", tmp_path, "--include-withheld"]
    assert subprocess.run([sys.executable, "-c", script, "export", live.path, *flags], cwd=ROOT).returncode == -9
    with pytest.raises(EarshotError, match="not a run"):
        command("sources", tmp_path)
    assert list(tmp_path.glob(".staged/*"))
    assert not list(export(live, tmp_path).glob(".staged/*"))
    assert "are whole" in command("verify", tmp_path)


def test_one_table_is_one_file_and_an_empty_run_is_a_run(live, tmp_path):
    command("export", live.path, "--out", tmp_path / "posts.parquet")
    handles = pd.read_parquet(tmp_path / "posts.parquet")["handle"].tolist()
    assert handles == ["heron.example.org", "heron.example.org", "newt.example.org"]
    empty = Live(tmp_path)
    command("export", empty.path, "--table", "gaps", "--out", tmp_path / "gaps.parquet")
    assert pd.read_parquet(tmp_path / "gaps.parquet").columns[:2].tolist() == ["start", "end"]
    assert "No window has been stored yet" in Page(export(empty, tmp_path / "copy")).text


def test_sources_lists_those_who_were_never_followed(live):
    assert "1 more account wrote on topic without being followed. --all" in command("sources", live.path)
    listed = json.loads(command("sources", live.path, "--all", "--json"))
    assert [(row["rank"], row["handle"], row["on_topic"]) for row in listed] == [
        (1, "heron.example.org", 2),
        (None, "newt.example.org", 1),
    ]
    assert re.search(r"never followed +1 +1 +@newt\.example\.org", command("sources", live.path, "--all"))


def test_every_stored_author_of_a_replay_has_a_handle(tmp_path):
    def tweet(number, user, text):
        time, author = f"Thu Jan 0{number // 10 + 1} 00:00:00 +0000 2026", {"id_str": user, "screen_name": f"u{user}"}
        return json.dumps({"id_str": str(number), "user": author, "text": text, "created_at": time})

    rows = [tweet(number, str(100 + number), "flood" if number % 2 else "lunch") for number in range(20)]
    (tmp_path / "tweets.jsonl").write_text("\n".join(rows))
    settings = {"keywords": ["flood"], "window": "1d", "k": 1, "discover": "topic", "keep_matches": True}
    command("export", replay(tmp_path / "tweets.jsonl", tmp_path / "run", **settings), "--out", tmp_path / "out.csv")
    posts = pd.read_csv(tmp_path / "out.csv")
    assert posts["handle"].tolist() == [f"u{number}" for number in range(101, 120, 2)]
