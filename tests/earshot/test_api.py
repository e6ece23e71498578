import html
import json
import os
import re
import subprocess
import sys
from datetime import timedelta

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import earshot
import policy_state
from pipeline.experiments.network import generate
from tests import support
from tests.wheel import installed  # noqa: F401 (a fixture)

TIMES = pd.date_range("2024-03-14 09:00", periods=6, freq="min", tz="UTC")
POSTS = pd.DataFrame({"id": range(6), "author": ["ann", "bob"] * 3, "text": ["flood", "lunch"] * 3, "time": TIMES})


def python(code, folder, program=sys.executable, **options):
    environment = options.pop("env", os.environ | {"PYTHONPATH": str(support.ROOT)})
    return subprocess.run([program, "-c", code], cwd=folder, env=environment, capture_output=True, text=True, **options)


def test_the_manuals_notebook_runs_from_a_wheel(installed, tmp_path):  # noqa: F811
    pq.write_table(generate(accounts=60, days=2, posts_per_day=600).drop_columns("subject"), tmp_path / "posts.parquet")
    cells = re.findall(r"```python\n(.*?)```", (support.ROOT / "docs" / "python.md").read_text(), re.DOTALL)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = python("\n".join([*cells, "print(earshot.__file__)"]), tmp_path, installed / "python", env=environment)
    assert done.returncode == 0, done.stderr
    assert str(installed.parent) in done.stdout
    assert re.search(r"^[1-9]\d?% of [\d,]+ posts are on topic\nFollowing 10 accounts caught [1-9]\d%", done.stdout)
    assert re.search(r"^hybrid +\d\.\d+ +\d+", done.stdout, re.MULTILINE)


def test_importing_is_quiet_and_light(tmp_path):
    done = python("import sys, earshot; print(sys.modules.keys() & {'apache_beam', 'pandas', 'kafka'})", tmp_path)
    assert (done.stdout, done.stderr) == ("set()\n", "")
    assert set(policy_state.__all__) < set(earshot.__all__)
    assert all(getattr(earshot, name) for name in earshot.__all__)


@pytest.mark.parametrize("theirs", ["pipeline.py", "transforms/__init__.py"])
def test_a_users_file_that_hides_ours_is_named_and_not_run(tmp_path, theirs):
    (tmp_path / theirs).parent.mkdir(exist_ok=True)
    (tmp_path / theirs).write_text("print('ran')")
    done = python("import earshot", tmp_path)
    assert f"{tmp_path / theirs.partition('/')[0]} hides" in done.stderr
    assert not done.stdout


def test_a_dataframe_replays_as_the_command_replays_its_file(tmp_path):
    frame = generate(accounts=60, days=1, posts_per_day=1200).drop_columns("subject").to_pandas()
    frame.to_parquet(tmp_path / "posts.parquet")
    flags = ["--keywords", "climate,solar", "--window", "1h", "--k", 4, "--out", tmp_path / "command"]
    support.earshot("replay", tmp_path / "posts.parquet", *flags)
    settings = {"keywords": pd.Series(["climate", "solar"]), "window": timedelta(hours=1), "k": np.int64(4)}
    run = earshot.replay(frame.set_index("time").astype({"author": "category"}), out=tmp_path / "run", **settings)

    theirs = earshot.open(tmp_path / "command")
    assert run.posts["on_topic"].any()
    pd.testing.assert_frame_equal(run.exposure, theirs.exposure)
    pd.testing.assert_frame_equal(run.posts, theirs.posts)
    assert run.summary["counts"]["posts"] == len(run.posts)
    assert list(run.table("gaps", ["cause"])) == ["cause"]
    assert set(run.sources["account"]) == set(run.exposure["account"])
    assert "climate" in html.unescape(
        re.fullmatch(r'<iframe [^>]*srcdoc="([^"<]*)"[^>]*></iframe>', run._repr_html_())[1]
    )
    with pytest.raises(earshot.EarshotError, match="already holds a run"):
        earshot.replay(frame, out=tmp_path / "run", **settings)


def test_files_edited_between_two_calls_are_read_afresh(tmp_path):
    words, scorer = tmp_path / "words.txt", tmp_path / "mine.py"
    for word, author in (("flood", "ann"), ("lunch", "bob")):
        words.write_text(word)
        scorer.write_text(f"def score(texts): return [text == {word!r} for text in texts]")
        assert earshot.topic(scorer=f"{scorer}:score")(word)
        settings = {"seeds": ["ann", "bob"], "window": "60s", "k": 2, "out": tmp_path / "run", "overwrite": True}
        run = earshot.replay(POSTS, keywords_file=words, **settings)
        assert set(run.posts.query("on_topic")["author"]) == {author}
        assert set(run.accounts["how"]) == {"seed"}


def test_read_joins_files_and_tables_and_warns_of_what_it_left_out(tmp_path):
    row = {"id": "9", "author": "cy", "text": "hi", "time": "2024-03-14T10:00:00Z"}
    (tmp_path / "more.jsonl").write_text(f"{json.dumps(row)}\n{{broken\n{json.dumps(row)}\n")
    messy = POSTS.assign(id=[0, 1, 2, "c", "d", "e"], notes=[1, "a", None, {}, [], 2.5])
    with pytest.warns(UserWarning, match="could not be used|rejected"):
        posts = earshot.read([messy, tmp_path / "more.jsonl"])
    assert sorted(posts["id"]) == [*"0129cde"]
    assert posts.attrs["report"]["duplicates"] == 1
    pd.testing.assert_frame_equal(earshot.read(posts), posts)


def test_a_topic_answers_in_the_shape_that_it_is_asked():
    flood = earshot.topic("flood, bbc.com")
    assert flood("Flood!") is True
    assert flood(iter(["flood", None, "dry"])).tolist() == [True, False, False]
    assert flood([]).tolist() == []
    assert flood(pd.Series(["dry", np.nan, "flood"], [7, 5, 3])).to_dict() == {7: False, 5: False, 3: True}
    posts = pd.DataFrame(
        {"text": ["a", "b", "c"], "attached": ["Flood", None, None], "links": [None, ["http://bbc.com"], []]}
    )
    assert flood.keywords(posts).tolist() == [["flood"], ["bbc.com"], []]
    assert flood(earshot.read(POSTS)).sum() == 3


@pytest.mark.parametrize(
    ("posts", "settings", "message"),
    [
        (POSTS, {"keyword": ["flood"]}, "Did you mean `keywords`"),
        (POSTS, {"k": 0}, "`k` cannot be used: Expected `int` >= 1"),
        (POSTS, {"window": 60}, "needs a unit"),
        (POSTS, {"scorer": len}, "FILE.py:FUNCTION"),
        ([{"text": "flood"}], {}, "got a dict"),
        (POSTS.drop(columns="author"), {}, "author"),
    ],
)
def test_a_mistake_is_explained(tmp_path, posts, settings, message):
    with pytest.raises(earshot.EarshotError, match=message):
        earshot.replay(posts, out=tmp_path / "run", **{"keywords": ["flood"]} | settings)
