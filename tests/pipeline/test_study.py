"""Study files and flags, as people really write them."""

import pytest

from pipeline.live.study import load_study
from policy_state import EarshotError
from tests.support import earshot

CLEAN = 'keywords = ["flood", "high water"]\nk = 20\nsample_rate = 0.1\nseeds = "seeds.txt"\n'
SOURCE = '[source]\ntype = "recording"\nfiles = "posts.jsonl"\n'


def load(folder, text, encoding="utf-8"):
    (folder / "My study.toml").write_bytes(text.encode(encoding))
    return load_study(str(folder / "My study.toml"))


def test_paths_start_beside_the_file(tmp_path):
    study = load(tmp_path, CLEAN + SOURCE)
    assert (study.name, study.discover) == ("My-study", "interactions")
    assert (study.out, study.seeds) == (str(tmp_path / "My-study-run"), str(tmp_path / "seeds.txt"))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + (CLEAN + SOURCE).replace("\n", "\r\n"),
        CLEAN.replace('["flood", "high water"]', '"flood, high water"') + SOURCE,
        CLEAN.replace("k = 20", 'K = "20"').replace("sample_rate", "sample-rate") + SOURCE,
    ],
)
def test_other_spellings_give_the_same_study(text, tmp_path):
    assert load(tmp_path, text) == load(tmp_path, CLEAN + SOURCE)


@pytest.mark.parametrize(
    ("text", "mend"),
    [
        (CLEAN + "polcy = 'cucb'\n" + SOURCE, "Did you mean `policy`"),
        (SOURCE + CLEAN, "above the first"),
        (CLEAN + "window = 900\n" + SOURCE, "needs a unit"),
        (CLEAN + "window = '1.5s'\n" + SOURCE, "whole number of seconds"),
        (CLEAN + "policy = \u201ccucb\u201d\n" + SOURCE, "line 5.*straight quotes"),
        (CLEAN.replace("20", "1000000") + SOURCE, "<= 40000 for `k`"),
        (CLEAN, r"needs a \[source\]"),
        (CLEAN + "[source]\ntype = 'twitter'", "must be one of: bluesky"),
    ],
)
def test_a_mistake_names_its_mend(text, mend, tmp_path):
    with pytest.raises(EarshotError, match=mend):
        load(tmp_path, text)


def test_a_secret_in_the_file_is_refused_unechoed(tmp_path):
    with pytest.raises(EarshotError, match="password_") as caught:
        load(tmp_path, CLEAN + SOURCE + '[kafka]\npassword = "hunter2"')
    assert "hunter2" not in str(caught.value)


def test_utf_16_is_named(tmp_path):
    with pytest.raises(EarshotError, match="Save it as UTF-8"):
        load(tmp_path, CLEAN + SOURCE, "utf-16")


@pytest.mark.parametrize(
    ("flags", "mend"),
    [
        (["--k", "0"], "--k '0'"),
        (["--window", "15"], "needs a number and a unit"),
        (["--sample-rate", "nan"], "--sample-rate"),
        (["--set", "c"], "NAME=VALUE"),
        (["--policy", "cucbv", "--set", "d=1"], "Its parameters: a, c, b"),
        (["--policy", "linucb"], "needs contexts"),
        (["--weights", "likes=1"], "own_post"),
        (["--discover", "interactions"], "give seeds"),
    ],
)
def test_a_bad_flag_names_its_mend(flags, mend, tmp_path):
    assert mend in earshot("replay", "absent.jsonl", "--keywords", "a", "--out", tmp_path, *flags, expect=2).stderr
