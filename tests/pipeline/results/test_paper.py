"""What goes into a paper is right: recall, the worked analysis, and an export from which a study can be repeated."""

import json
import re
import runpy
import shlex
import shutil
import tomllib
from datetime import UTC, datetime, timedelta
from itertools import takewhile

import numpy as np
import pandas as pd
import pytest
import yaml

from pipeline import __version__
from pipeline.config.keys import as_keys
from pipeline.connectors.registry import load_study
from pipeline.store.orders import file_order
from tests.pipeline.runs import FIRST, HOSTILE, Live, Page, at, command, post, watch
from tests.support import ROOT
from transforms.windows.orders import Order

KEYWORDS = ["flood", "flut", "high water", "-flood light"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A replay of six days, in which German accounts write on topic far more often than English ones."""
    folder, rng, start = tmp_path_factory.mktemp("paper"), np.random.default_rng(0), datetime(2030, 1, 1, tzinfo=UTC)
    with open(folder / "posts.jsonl", "w") as file:
        for number, minute in enumerate(np.sort(rng.integers(0, 6 * 1440, 4000)).tolist()):
            author = int(rng.integers(40))
            language, word, chance = ("de", "Flut", 0.8) if author < 3 else ("en", "flood", 0.1)
            text = f"{word if rng.random() < chance else 'lunch'} {number}"
            time = (start + timedelta(minutes=minute)).isoformat()
            print(
                json.dumps(
                    {"id": str(number), "author": f"writer{author}", "text": text, "time": time, "language": language}
                ),
                file=file,
            )
    (folder / "words.txt").write_text("\n".join(KEYWORDS))
    (folder / "panel.txt").write_text("writer7\nwriter0\nwriter21\n")
    flags = (
        f"--keywords-file {folder}/words.txt --seeds {folder}/panel.txt --window 2h --k 6 --seed 3 --until 2030-01-06"
    )
    others = "--random-share 0.2 --weights own_post=2 --policy epsilon-greedy --set c=0.5"
    command("replay", folder / "posts.jsonl", "--out", folder / "demo/run", *flags.split(), *others.split())
    return folder


def block_after(words, note):
    """The indented block that follows some words."""
    lines = note.partition(words)[2].partition("\n")[2].splitlines()
    return "\n".join(line[4:] for line in takewhile(lambda line: not line[:1].strip(), lines))


def test_recall_matches_a_count_made_from_the_input(folder):
    stream = pd.read_json(folder / "posts.jsonl", lines=True, dtype={"id": str})
    stream = stream[~stream["text"].str.startswith("lunch") & (stream["time"] < "2030-01-06")]
    stream["caught"] = stream["id"].isin(pd.read_parquet(folder / "demo/run/posts")["id"])
    text, recall = Page(folder / "demo/run").text, stream["caught"].mean()
    assert json.loads((folder / "demo/run/summary.json").read_text())["recall"] == pytest.approx(recall)
    assert f"{recall:.1%} recall by following, of the {len(stream)} in the stream" in text
    for language, keyword in (("de", "flut"), ("en", "flood")):
        caught = stream[stream["language"] == language]["caught"]
        assert f"{language} {caught.sum()} {len(caught)} " in text
        assert f"{keyword} {caught.sum()} {len(caught)} " in text
    assert "known accounts wrote" not in text


def test_a_replay_is_repeated_from_its_export_alone(folder, tmp_path, monkeypatch):
    command("export", folder / "demo/run", "--out", tmp_path / "out")
    note = (tmp_path / "out/README.md").read_text()
    assert str(folder) not in note
    monkeypatch.chdir(tmp_path)
    (tmp_path / "posts.jsonl").write_bytes((folder / "posts.jsonl").read_bytes())
    (tmp_path / "seeds.txt").write_text(block_after("### `seeds.txt`", note))
    command(*shlex.split(block_after("Run this beside", note))[1:])
    for table in ("exposure", "posts"):
        pd.testing.assert_frame_equal(
            *(pd.read_parquet(run / table) for run in (tmp_path / "again", folder / "demo/run"))
        )


def test_a_live_study_is_repeated_as_it_began_and_lists_its_amendments(tmp_path):
    live = Live(tmp_path, ["alice", "bob"], keywords=["climate", 'a "b"'], daily_posts=500)
    changes = [("keywords", ["climate", 'a "b"'], ["climate", "#cop40"]), ("k", 3, 5), ("weights", [1] * 5, [2] * 5)]
    rows = [{"setting": name, "before": json.dumps(old), "after": json.dumps(new)} for name, old, new in changes]
    file_order(live.run.path, Order(time=at(0), window=FIRST + 1, action="amend"))
    assert "given on 2027-01-15 08:00 UTC has not taken effect" in Page(live.window([], [watch("alice")]).path).text
    live.window([], [watch("alice")], amendments=rows)
    command("export", live.path, "--out", tmp_path / "out")
    note, page = (tmp_path / "out/README.md").read_text(), Page(live.path).text
    for said in (" ".join(note.split()), page):
        assert 'From 2027-01-15 08:15 UTC, the keywords gained “#cop40” and lost “a "b"”.' in said
        assert "k changed from 3 to 5" in said
    assert "Posts matching “climate” or “#cop40” (as amended)" in page
    assert "not taken effect" not in page + note
    assert pd.read_csv(tmp_path / "out/amendments.csv")["setting"].tolist() == ["keywords", "k", "weights"]

    (tmp_path / "again.toml").write_text(block_after("It began with this study file", note))
    again, first = load_study(str(tmp_path / "again.toml")), load_study(str(live.study))
    for name in ("keywords", "k", "window", "discover", "daily_posts"):
        assert as_keys(again)[name] == as_keys(first)[name]
    assert (again.source["files"], block_after("### `seeds.txt`", note).split()) == (["posts.jsonl"], ["alice", "bob"])


def test_a_csv_export_reads_back_exactly(tmp_path):
    texts = [
        *HOSTILE,
        "'twas",
        "007",
        "NA",
        r"a literal \x1b, \u202e and \x5c",
        " two\r\nlines ",
        "-",
        "R&amp;D",
        "\x00",
    ]
    posts = [post(f"{10**18 + index}", "did:plc:a", text) for index, text in enumerate(texts)]
    thread = {"parent": f"{10**18}", "root": f"{10**18}", "quoted": "7", "attached": "=a card\x07", "language": "no"}
    lists = {"links": ["https://example.org/a,b?c=[1]"], "hashtags": ["été", "2030"]}
    posts.append(post("reply", "501", "@a yes", kind="reply", target="did:plc:a", **thread, **lists))
    live = Live(tmp_path).window(posts, [watch("did:plc:a")])
    command("export", live.path, "--out", tmp_path / "posts.csv")
    command("convert", tmp_path / "posts.csv", "--out", tmp_path / "back.jsonl")
    back = {row["id"]: row for row in map(json.loads, (tmp_path / "back.jsonl").read_bytes().splitlines())}
    for written in posts:
        expected = {name: value for name, value in written.items() if name not in ("on_topic", "why")}
        assert {name: back[written["id"]].get(name) for name in expected} == expected
        assert datetime.fromisoformat(back[written["id"]]["time"]) == at(0, 1)


def test_the_worked_analysis_needs_only_an_export_and_agrees_with_the_ranking(folder, tmp_path, monkeypatch):
    page = (ROOT / "docs/analysis.md").read_text()
    shutil.copytree(folder / "demo", tmp_path / "demo")
    monkeypatch.chdir(tmp_path)
    rates = {row["account"]: row["per_hour"] for row in json.loads(command("sources", "demo/run", "--json"))}
    for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines():
        command(*shlex.split(line)[1:])
        shutil.rmtree("demo", ignore_errors=True)
    (tmp_path / "analysis.py").write_text("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    made = runpy.run_path("analysis.py")
    assert pd.read_csv("sources.csv")["account"][0] in {"writer0", "writer1", "writer2"}
    assert made["table"]["per_hour"].to_dict() == pytest.approx({name: rates[name] for name in made["table"].index})
    assert made["panel"].shape[1] > 0
    assert (tmp_path / "trend.png").read_bytes().startswith(b"\x89PNG")


def test_the_citation_is_of_this_version():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert (citation["version"], citation["license"]) == (__version__, project["license"])
