"""Exports are whole, inert, free of deleted posts, and explained."""

import csv
import hashlib
import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import pandas as pd
import pytest

from pipeline.results import lookup
from pipeline.results.pseudonyms import KEY_VARIABLE, Pseudonyms
from pipeline.store.orders import give_order
from policy_state.errors import EarshotError
from tests.pipeline.runs import HOSTILE, Live, at, command, post, watch
from tests.support import ROOT

LONG_ID, ALICE = "1307464239158194177", "did:plc:wonderland"
KEY = "a key that is long enough"
RISKY = ["+1", "-2", "@bob", " =1+1", "\t=1", "'quoted", "007", "1e5", "3/4", "TRUE", "March 5", "123456789012"]
SAFE = ["42", 'two\nlines, "quoted" é 😀', "a = b", "5 reasons", ""]


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    posts = [post(f"p{index}", "bob", text, raw="{}") for index, text in enumerate(HOSTILE + RISKY + SAFE)]
    posts += [
        post(LONG_ID, ALICE, "to @Bob at https://x.com/bob/status/1", kind="reply", target="bob"),
        post(f"at://{ALICE}/p/1", ALICE, kind="repost", target="bob", original="p0", on_topic=False),
        post("deleted", "bob", "regretted"),
        post("echo", ALICE, "regretted", kind="repost", target="bob", original="deleted"),
        *(post(f"h{index}", name, kind="reply", target="bob") for index, name in enumerate(HOSTILE)),
    ]
    made = Live(tmp_path_factory.mktemp("export"), ["bob", ALICE]).window(
        posts, [watch("bob", 0.5), watch(ALICE, None)]
    )
    return made.window([], [watch("bob", 0.25)], deletions=[{"id": "deleted", "account": "bob"}])


def json_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_csv_keeps_ids_whole_and_text_inert(live, tmp_path):
    command("export", live.path, "--format", "csv", "--out", tmp_path / "posts.csv")
    with open(tmp_path / "posts.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    texts = [row["text"] for row in rows]
    assert texts[len(HOSTILE) :][: len(RISKY + SAFE)] == [f"'{text}" for text in RISKY] + SAFE
    assert texts[1] == f"'{HOSTILE[1]}"
    assert texts[2] == r"\x1b]0;owned\x07\x1b[2J climate \u202e"
    assert not [cell for row in rows for cell in row.values() if cell.lstrip()[:1] in tuple("=+-@") or "\x1b" in cell]
    assert f"'{LONG_ID}" in {row["id"] for row in rows}
    assert "regretted" not in texts
    assert pd.to_datetime(pd.read_csv(tmp_path / "posts.csv")["time"])[0] == at(0, 1)


def test_a_folder_gets_every_table_and_a_note_that_explains_each_column(live, tmp_path):
    command("export", live.study, "--format", "jsonl", "--out", tmp_path / "all")
    posts, note = json_lines(tmp_path / "all/posts.jsonl"), (tmp_path / "all/README.md").read_text()
    assert [row["text"] for row in posts[: len(HOSTILE + RISKY)]] == HOSTILE + RISKY
    assert posts[0]["raw"] == "{}"
    assert [row["reward"] for row in json_lines(tmp_path / "all/exposure.jsonl")] == [0.5, None, 0.25]
    for path in (tmp_path / "all").glob("*.jsonl"):
        section = note.partition(f"### `{path.name}`")[2].partition("###")[0]
        assert hashlib.sha256(path.read_bytes()).hexdigest() in section
        assert all(f"| `{column}` |" in section for row in json_lines(path) for column in row)
    assert "not a random sample" in note
    assert "keywords = climate" in note
    assert str(live.path.parent) not in note


def test_ids_are_bare_and_leave_out_deleted_posts(live, tmp_path):
    command("export", live.path, "--format", "ids", "--out", tmp_path / "ids.txt")
    ids = (tmp_path / "ids.txt").read_text().splitlines()
    assert LONG_ID in ids
    assert len(ids) == live.run.summary().counts.posts - 2
    assert not {"deleted", "echo"} & set(ids)
    assert (tmp_path / "ids.txt.README.md").exists()


def test_the_graph_counts_interactions_and_markup_stays_a_name(live, tmp_path):
    command("export", live.path, "--out", tmp_path / "graph.graphml")
    root = ElementTree.parse(tmp_path / "graph.graphml").getroot()
    nodes = {node.get("id"): {data.get("key"): data.text for data in node} for node in root.findall(".//{*}node")}
    edges = {
        (edge.get("source"), edge.get("target")): [data.text for data in edge] for edge in root.findall(".//{*}edge")
    }
    assert len(nodes) == 2 + len(HOSTILE)
    assert HOSTILE[0] in nodes
    assert {end for edge in edges for end in edge} == set(nodes)
    assert edges[ALICE, "bob"] == ["2", "1", "1", "1"]
    assert (nodes["bob"]["node_windows"], nodes["bob"]["node_reward"]) == ("2", "0.75")


@pytest.mark.parametrize("form", ["csv", "jsonl", "graphml"])
def test_pseudonyms_leave_no_name_id_or_key(live, form, tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    command("export", live.path, "--format", form, "--pseudonyms", "--out", tmp_path / "out")
    everything = "".join(path.read_text() for path in (tmp_path / "out").iterdir()).lower()
    assert not re.search(rf"bob|wonderland|{LONG_ID}|{KEY}", everything)
    assert Pseudonyms(KEY.encode(), set()).account("bob") in everything


def test_a_key_gives_the_same_pseudonym_everywhere(live, tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    (tmp_path / "same").write_text(f"\ufeff{KEY}\r\n")
    (tmp_path / "other").write_text(KEY.upper())
    replies = []
    for index, flags in enumerate(
        [["--pseudonyms"], ["--key-file", tmp_path / "same"], ["--key-file", tmp_path / "other"]]
    ):
        command("export", live.path, *flags, "--out", tmp_path / f"{index}.jsonl")
        replies.append(next(row for row in json_lines(tmp_path / f"{index}.jsonl") if row["kind"] == "reply"))
    assert replies[0] == replies[1]
    assert replies[0]["author"] != replies[2]["author"]
    assert replies[0]["text"].startswith(f"to @{replies[0]['target']} at link_")


@pytest.mark.parametrize(
    "text",
    [
        "@carol's", ".@carol", "@carol.bsky.social", "@carol@host.org", "u/carol", "carol@host.org", "见@carol说",
        "bsky.app/profile/carol...", "https://carol.example.org", "at://did:plc:carol/p/1", "@did:plc:carol",
        "carol.bsky.social", "#RepCarol says repcarol", "carol-smith",
    ],
)  # fmt: skip
def test_pseudonyms_cover_the_ways_of_naming_someone(text):
    hidden = Pseudonyms(KEY.encode(), {"repcarol", "carol-smith"}).text(f"Ask {text} now.")
    assert "carol" not in hidden.lower()
    assert re.fullmatch(r"Ask .+ now\.", hidden)


@pytest.mark.parametrize("unit", ["a", "a.", "a-", "a@", "a+", "did:", "at:/", "www", "é", "/u"])
def test_pseudonyms_take_linear_time(unit):
    """At this length, quadratic time is hours."""
    assert Pseudonyms(KEY.encode(), {"repcarol"}).text(unit * 500_000 + "\nrepcarol").endswith("\n[account]")


def test_an_account_named_like_a_setting_leaves_the_note_alone(tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    live = Live(tmp_path, ["active", "hybrid", "recording"]).window([], [watch("active")])
    command("export", live.path, "--pseudonyms", "--out", tmp_path / "out")
    assert 'discover = "active"' in (tmp_path / "out/README.md").read_text()


def test_a_forget_that_cannot_be_finished_is_honoured_all_the_same(tmp_path, monkeypatch):
    live = Live(tmp_path, [ALICE, "bob"], keywords=["climate", ALICE])
    live.window([post("1", ALICE)], [watch(ALICE, 0.1, on_topic=1), watch("bob")], final=True)
    command("steer", live.path, "--pin", ALICE)
    give_order(live.run.path, "forget", [ALICE], 0)
    monkeypatch.setattr(lookup, "finish_forgetting", lambda run, then: False)  # as in a read-only folder
    command("export", live.path, "--out", tmp_path / "out")
    command("report", live.path, "--out", tmp_path / "out/report.html")
    said = command("sources", live.path) + command("tail", live.path, "-n", 5)
    assert "wonderland" not in said + "".join(path.read_text() for path in (tmp_path / "out").iterdir())


def test_a_killed_export_leaves_nothing_behind(live, tmp_path):
    script = (
        "import os, sys; from pipeline.cli import main; from pipeline.results import export;"
        "export.note_for = lambda *_: os.kill(os.getpid(), 9); main()"
    )
    done = subprocess.run([sys.executable, "-c", script, "export", live.path, "--out", tmp_path], cwd=ROOT)
    assert done.returncode == -9
    if sys.platform != "linux":
        command("export", live.path, "--out", tmp_path / "ids.txt", "--format", "ids")
    assert not [path for path in tmp_path.iterdir() if not path.name.startswith("ids.txt")]


def test_an_empty_run_exports_headers(tmp_path):
    live = Live(tmp_path)
    for form in ("csv", "graphml"):
        command("export", live.path, "--format", form, "--out", tmp_path / form)
    assert "author" in pd.read_csv(tmp_path / "csv/posts.csv").columns
    assert not ElementTree.parse(tmp_path / "graphml/graph.graphml").findall(".//{*}node")


def test_mistakes_are_refused_before_anything_is_written(live, tmp_path, monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    (tmp_path / "mine.csv").write_text("mine")
    for flags, mend in [
        (["--out", tmp_path / "mine.csv"], "--overwrite"),
        (["--out", live.path / "copy.csv"], "inside the run"),
        (["--out", tmp_path / "a.csv", "--pseudonyms"], KEY_VARIABLE),
        (["--out", tmp_path / "a.graphml", "--table", "gaps"], "csv, jsonl and parquet"),
    ]:
        with pytest.raises(EarshotError, match=mend):
            command("export", live.path, *flags)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
